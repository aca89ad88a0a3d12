"""Finds the parts of a model that have a treatment of their own: blocks and heads.

Nothing is stored on a module, so copies, pickles and state dicts show no trace of it.

discovery.py    finds the repeated blocks and the heads in a tree of modules
checkpoints.py  finds the modules that a script's checkpoint is around
backend.py      Inductor with eager's random numbers, or aot_eager if Inductor fails
compiler.py     compiles blocks, under TORCH_MEMORY_AUTO_COMPILE=1
"""
