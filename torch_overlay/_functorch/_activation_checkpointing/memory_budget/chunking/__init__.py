"""Runs chains of ops on one chunk of rows at a time, so that no large tensor is whole.

row_ops.py             the ops that may be chunked
axes.py                whether an op treats each row alone
simplify.py            takes losses apart, and drops what would only be in the way
inlining.py            replaces a node by the ops that a function calls
embeddings.py          gives a tied weight one gradient, not two
padding.py             undoes the padding of a matmul's rows
regions.py             the chains that are worth chunking
hoisting.py            computes a loss's gradients with the loss, to recompute nothing
scaling.py             multiplies them by the gradient that flows in
optional_gradients.py  spares unused logits a gradient of zeros
stages.py              turns a region into the bodies of its loops
loop_body.py           such a body, as text that the compile caches can store
loop.py                the op that runs one
batching.py            runs that op on a batch of gradients
loop_costs.py          the time and the memory that a loop takes
rewrite.py             a copy of the joint graph with loops in it
"""
