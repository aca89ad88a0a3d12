"""An exact 0/1 knapsack solver. It knows nothing of graphs or of config."""
