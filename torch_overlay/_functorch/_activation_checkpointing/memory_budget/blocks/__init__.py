"""Compiles what a script has not, so that a budget has graphs to plan.

Nothing is stored on a module, so copies, pickles and state dicts show no trace of it.

discovery.py    finds the repeated blocks and the heads in a tree of modules
backend.py      Inductor with eager's random numbers, or aot_eager if Inductor fails
fallback.py     checkpoints a block that cannot be compiled, where that is safe
head.py         joins an eager head and its loss into one graph
checkpoints.py  finds the blocks that a script's checkpoint is around
compiler.py     decides how each call of a module, and each checkpoint, is run
"""
