"""Shows a plan, and the frontier that it was chosen from."""
