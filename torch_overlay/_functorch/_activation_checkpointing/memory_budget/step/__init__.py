"""One budget for all that a training step holds on its device.

Every graph starts on its lowest plan. Once a whole step has been measured, the memory
that is left is shared out, and each graph that gains by it is compiled once more.

budget.py      reads the setting, and the size of the device
limit.py       the bytes that may be reserved, and how many of them plans may use
census.py      finds the tensors that are alive, and what they are for
meters.py      follow the bytes in use from one mark to the next
graphs.py      a graph's plans, its calls, and the guard that picks a plan for each
watch.py       follows the calls, and marks where each begins and ends
timeline.py    turns marks into moments that hold under any plan
allocation.py  chooses the plans: a pure function
sharing.py     applies that to the graphs
report.py      what memory_report returns
governor.py    decides when to watch, to plan and to warn
tuning.py      keeps Inductor's timing trials within the budget
out_of_memory.py  adds a note to the error
pieces.py      shares a budget for one graph among the pieces that DDP cuts from it
hooks.py       all that PyTorch calls
"""
