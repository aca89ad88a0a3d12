"""Applies the torch-knapsack patch set to a PyTorch install or checkout."""
