"""Recomputes the activations of uncompiled code, by replaying its ATen ops.

While a forward pass runs, a dispatch mode records its ops and saved-tensor hooks take
what autograd saves. The record is cut into stretches where few bytes are alive. A
stretch keeps the tensors that it read from outside, its sources, so it can drop the
activations that it made and replay them when the backward pass asks for one.

The script's Python runs once, and nothing here needs a compiler.

ops.py              what an op writes, and whether it repeats its results
kernel_settings.py  the global flags that choose an op's kernel
values.py           names the contents of each storage, and notices any write
recorded_op.py      one call of an op, which holds no tensor
activations.py      holds what autograd saves
stretch.py          the ops from one cut to the next, and their replay
cuts.py             decides where a stretch ends
recorder.py         the dispatch mode
retry.py            runs an op or a replay again once room has been made for it
stacks.py           puts a mode and hooks under the script's own
schedule.py         decides what to drop and what to join: pure functions
holdings.py         carries that out
host_copies.py      moves what is left to the host
streaming.py        the mode that fetches weights from the host
spilling.py         the mode that moves an optimizer's results there
tape.py             the saved-tensor hooks, and the one object that others use
witness.py          shows that a checkpoint's second run changes nothing
"""
