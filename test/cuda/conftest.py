"""These need a CUDA build of torch, and a card or the null GPU: `run.py test-cuda`."""

import gc

import pytest

import torch


def parameters_on_the_card():
    return sum(type(x) is torch.nn.Parameter and x.is_cuda for x in gc.get_objects())


@pytest.fixture(autouse=True)
def empty_card():
    before = parameters_on_the_card()
    yield
    # Ending the budget brings offloaded state back, which needs the room.
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch.compiler.set_memory_budget(None)
    torch._dynamo.reset()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    # A model that stayed would fail whichever later test counts the parameters.
    assert parameters_on_the_card() <= before
