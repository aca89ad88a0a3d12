"""Chooses what a training step keeps, recomputes and runs in chunks, to fit a budget.

Each part imports only the parts above it.

switches.py  reads the variables that turn something on or off
strict.py    whether a failure of planning raises; every part asks it
context.py   what the calling thread is in the middle of
storages.py  a tensor as a storage and a layout
graph/       the joint graph, its sizes, and ways to describe its ops
rules/       what the backward pass must not recompute or read again
stock/       checks on PyTorch's own setting, activation_memory_budget
settings.py  the budgets as the user wrote them; several parts read them
device/      a device's capacity, meters, workspace and speed
costs/       the time and the workspace of one op
plan/        plans as data, their simulation, and the search and selection
backends/    check a plan against the code that will really run
chunking/    rewrites wide layers as loops over chunks of rows
heads/       keeps the logits of compiled graphs out of memory
offload/     moves tensors to the host and back
tape/        records the ops of uncompiled code, and replays them
rows/        computes the logits of uncompiled code by chunks of rows
report/      the log, the trade-off table and the wording of warnings
partition/   plans one graph while it is being compiled
runtime/     follows calls and steps, and shares a budget among units
blocks/      finds the heads and blocks of a model
hooks/       what PyTorch calls; no other part reads its config
"""
