"""Moves tensors to the host and back. runtime/offloading.py decides which, and when.

host.py             pinned memory within the host's limit, and the stream that copies
saved_tensors.py    a call's saved tensors, from its forward to its backward pass
optimizer_state.py  an optimizer's state, which comes back a part at a time
"""
