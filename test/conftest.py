import os


# The scripts that tests start inherit it.
os.environ["TORCH_MEMORY_BUDGET_STRICT"] = "1"
