"""PyTorch's CUDA sanitizer, for runs that compile.

Importing it makes every allocation call into Python, which slows a step and turns an
out-of-memory error into a SystemError. Import it only in a run that uses it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.cuda._sanitizer import CUDASanitizerDispatchMode


class Sanitizer(CUDASanitizerDispatchMode):
    """Unlike its base class, it leaves compiling on. It cannot see Triton kernels."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, *args: Any) -> Any:
        # Asking for the address of lazy logits would compute them.
        if set(types) - {torch.Tensor, torch.nn.Parameter}:
            return NotImplemented
        return super().__torch_dispatch__(func, types, *args)
