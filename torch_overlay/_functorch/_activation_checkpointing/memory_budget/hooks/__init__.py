"""What PyTorch's own code calls. With no budget and no report, each returns at once.

partitioner.py  plans a joint graph
process.py      set_memory_budget, memory_report, and the hooks of the whole process
compiler.py     wraps Dynamo's backend, and the autograd function that comes of it
modules.py      decides how a module's call, a checkpoint and a backward pass are run
heads.py        decides which matmuls are a head's
loading.py      keeps a model within the budget while it is loaded
tuning.py       keeps Inductor's timing trials within the budget
"""
