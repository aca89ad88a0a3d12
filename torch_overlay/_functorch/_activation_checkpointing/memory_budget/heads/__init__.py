"""Keeps a model's logits out of memory, in the graphs that a script compiles.

chunking/ can run a head and its loss a chunk of rows at a time, but only if nothing
needs the logits whole. The files here remove the usual reasons why something does.

ops.py          sorts the ops that scripts apply to logits
selections.py   moves a choice of rows from the logits to the hidden states
borrowed.py     keeps a weight as it was, for an output that may be computed later
lazy_tensor.py  a tensor that is computed when it is first read
outputs.py      makes a graph return such a tensor in place of its logits
rewrite.py      applies both rewrites to one of Dynamo's graphs, if it needs them
"""
