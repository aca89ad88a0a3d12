"""Plans one graph, in the middle of its compile.

variants.py  the graph as it is, and with its widest regions chunked
seeds.py     plans of activation_memory_budget, for the search to start from
trial.py     partitions a graph for a check, and leaves it as it was
planner.py   builds the table of plans, and picks the one that a request asks for
"""
