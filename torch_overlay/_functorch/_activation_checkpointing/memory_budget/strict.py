"""TORCH_MEMORY_BUDGET_STRICT=1 makes a failure of planning an error.

Otherwise a failure costs only time or memory, and so can go unnoticed in a test.
"""

import os


def is_strict() -> bool:
    return os.environ.get("TORCH_MEMORY_BUDGET_STRICT") == "1"
