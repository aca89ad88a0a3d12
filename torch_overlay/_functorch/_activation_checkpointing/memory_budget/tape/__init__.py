"""Recomputes the activations of uncompiled code, by replaying its ATen ops.

While a forward pass runs, a dispatch mode records its ops and saved-tensor hooks take
what autograd saves. The record is cut into stretches where few bytes are alive. A
stretch keeps the tensors that it read from outside, its sources, so it can drop the
activations that it made and replay them when the backward pass asks for one.

The script's Python runs once, and nothing here needs a compiler.
"""
