"""Small models and a training loop for the CUDA tests."""

import contextlib
import functools
import os
import subprocess
import sys
import warnings

import torch
import torch.nn.functional as F
from benchmarks.cuda_models import Block, Gpt
from torch import nn


MB = 10**6


def blocks(count, dropout=0.0, dtype=torch.bfloat16, device="cuda"):
    """Return a model and its batch. Each block saves about 270 MB in bfloat16."""
    torch.manual_seed(0)
    attend = functools.partial(F.scaled_dot_product_attention, dropout_p=dropout)
    with torch.device(device):
        model = nn.Sequential(*(Block(256, attend) for _ in range(count))).to(dtype)
        return model, torch.randn(64, 512, 256, dtype=dtype)


def compiled_blocks(count, **options):
    model, x = blocks(count)
    for block in model:
        block.compile(**options)
    return model, x


def language_model(words, shape=(16, 512)):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Gpt(1, F.scaled_dot_product_attention, 256, words).bfloat16()
        return model, torch.randint(words, shape)


def limit_card(size):
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(size / total)


@contextlib.contextmanager
def listening():
    """Yield a list that gets the budget's warnings when the block ends."""
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield said
    said += [str(w.message) for w in caught if "budget" in str(w.message)]


class Training:
    def __init__(self, model, x, budget):
        torch.compiler.set_memory_budget(budget)
        self.model, self.x = model, x
        self.optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        self.warnings, self.losses = [], []

    def steps(self, count=6):
        with listening() as said:
            for _ in range(count):
                self.optimizer.zero_grad()
                loss = self.model(self.x).float().square().mean()
                loss.backward()
                self.optimizer.step()
                self.losses.append(loss.item())
        self.warnings += said
        return self

    def peak(self):
        """Return what one more step allocates."""
        torch.cuda.reset_peak_memory_stats(self.x.device)
        self.steps(1)
        return torch.cuda.max_memory_allocated(self.x.device)


def in_new_process(function, **variables):
    """For settings that are read once. function is a test module's own."""
    name = function.__module__
    code = f"import {name}; {name}.{function.__name__}()"
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, "-c", code], env=os.environ | variables, check=True)
