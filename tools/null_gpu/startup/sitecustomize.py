"""As soon as torch is imported, this turns cuDNN off and wraps the CUDA kernels."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any


class _TorchLoader(SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        module._C._set_cudnn_enabled(False)
        module._C._set_sdp_use_cudnn(False)
        import_module("null_gpu.ops").install()
        if "NULL_GPU_VALUES" in os.environ:
            import_module("null_gpu.interpreter").install()


class _TorchFinder:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec is not None and spec.origin is not None:
            spec.loader = _TorchLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _TorchFinder())
