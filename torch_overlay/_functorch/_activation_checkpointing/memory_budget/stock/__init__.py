"""Checks on activation_memory_budget, the setting that stock PyTorch has."""
