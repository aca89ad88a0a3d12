"""Moves tensors to the host and back. runtime/ decides which, and when.

host.py           pinned memory within the host's limit, and the stream that copies
mapped.py         weights, gradients and state, which stay tensors of the device there
fetching.py       copies of those on the device, for the ops that read them
optimizers.py     an element-wise optimizer's step, a few parameters at a time
saved_tensors.py  a call's saved tensors, from its forward to its backward pass
"""
