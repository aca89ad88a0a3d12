"""Keeps the logits of uncompiled code out of memory, below autograd.

A head's matmul returns a tensor that has no memory. An ATen op that treats each of its
rows alone gives another such tensor, or a small result that is computed a chunk of rows
at a time. Any other op has it computed whole. The backward pass is autograd's own, and
its ops take the same path, so hooks, custom functions and no_grad need no cases.

nodes.py          expressions that can be computed for any range of rows
rules.py          which ops treat each row alone, and what each of them gives
transposes.py     the same for transposed arguments
columns.py        expressions for a transpose, and for a softmax along columns
elements.py       single elements, such as a diagonal
products.py       the matmuls of a head's backward pass, which share one pass
cross_entropy.py  takes those in the forward pass, where the loss allows it
tensor.py         the tensor that scripts see
modes.py          where such tensors begin: in a head, and in a reduction's backward
samples.py        the same for frozen convolutions, whose rows are a batch's samples
"""
