"""What the backward pass may not recompute, whatever the budget."""
