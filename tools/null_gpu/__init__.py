"""Runs a CUDA build of PyTorch on a machine with no card: see docs/null-gpu.md.

A library takes the place of NVIDIA's driver, runtime and cuBLAS. Dispatch, the
allocator and the compilers are real. No kernel runs, and every value reads as zero,
unless the CPU is asked to compute them.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path


HERE = Path(__file__).resolve().parent
# The bytes of each model of card. driver/card.h has their shapes and rates.
MODELS = {"h100": 85_029_158_912, "rtx4090": 25_386_352_640, "t4": 15_828_320_256}
# What turns values on, for a process that is started on the null GPU.
VALUES = {"NULL_GPU_VALUES": "1", "TRITON_INTERPRET": "1"}


class Counts(ctypes.Structure):
    """Totals since the process began, but for pinned_bytes, which is a level."""

    _fields_ = [
        (name, ctypes.c_double)
        for name in (
            *("matmul_flops", "launches", "bytes_to_host", "bytes_to_device"),
            *("synchronizations", "pinned_bytes", "seconds", "attention_flops"),
            *("mapped_bytes", "mapped_matmuls"),
        )
    ]


def is_active() -> bool:
    return "NULL_GPU_BYTES" in os.environ


def has_values() -> bool:
    """Whether what is computed on the card can be read. On a real one it can."""
    return "NULL_GPU_VALUES" in os.environ or not is_active()


def counts() -> Counts:
    return Counts.from_buffer_copy(Counts.in_dll(ctypes.CDLL(None), "null_gpu_counts"))


def environment(
    size: float | None = None, count: int = 1, model: str = "h100"
) -> dict[str, str]:
    """Return the variables that give a process and its children count cards."""
    library = _build()

    def before(variable: str, *paths: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, paths), os.getenv(variable)]))

    return {
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", library.parent),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "PYTHONPATH": before("PYTHONPATH", HERE / "startup", HERE.parent),
        "NULL_GPU_BYTES": str(size or MODELS[model]),
        "NULL_GPU_MODEL": model,
        "NULL_GPU_COUNT": str(count),
    }


def _build() -> Path:
    sources = sorted(HERE.glob("driver/*"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]
    folder = Path(tempfile.gettempdir(), f"null_gpu-{os.getuid()}-{digest}")
    library = folder / "libcuda.so.1"
    if library.exists():
        return library
    site = Path(sysconfig.get_path("platlib"))
    headers = [site / "nvidia/cu13/include", site / "triton/backends/nvidia/include"]
    if not all(map(Path.is_dir, headers)):
        sys.exit(f"The null GPU needs a CUDA 13 build of torch, and {site} has none.")
    folder.mkdir(exist_ok=True)
    draft = folder / f"draft.{os.getpid()}"
    command = ["c++", "-O2", "-std=c++17", "-shared", "-fPIC", "-o", str(draft)]
    command += [f"-Wl,-soname,{library.name}", *(f"-I{path}" for path in headers)]
    command += [str(path) for path in sources if path.suffix == ".cpp"]
    subprocess.run([*command, "-ldl"], check=True)
    # The same library answers for NVML.
    link = folder / f"link.{os.getpid()}"
    link.symlink_to(library.name)
    link.rename(folder / "libnvidia-ml.so.1")
    return draft.rename(library)
