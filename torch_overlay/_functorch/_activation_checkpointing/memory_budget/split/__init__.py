"""Runs chains of ops a block of rows at a time, so that no large tensor is whole.

row_ops.py   the ops that may be split
axes.py      whether an op treats each row alone
simplify.py  takes losses apart, and drops what would only be in the way
padding.py   undoes the padding of a matmul's rows
regions.py   the chains worth splitting
hoisting.py  computes a loss's gradients with the loss, to recompute nothing
scaling.py   multiplies them by the gradient that flows in
stages.py    turns a chain into the programs of its loops
program.py   a loop's body, as text that the compile caches can store
loop.py      the op that runs one
batching.py  runs that op on a batch of gradients
rewrite.py   a copy of the joint graph with loops in it
prices.py    the time and memory that a loop takes
family.py    lets a budget choose the chains and the size of a block
"""
