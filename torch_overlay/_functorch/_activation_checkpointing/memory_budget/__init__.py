"""Chooses what a compiled graph saves and recomputes. pipeline.py is the map."""
