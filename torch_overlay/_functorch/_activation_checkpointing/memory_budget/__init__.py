"""Chooses what a compiled graph saves, recomputes and runs in chunks, to fit a budget.

Each part imports only the parts above it.

strict.py    whether a failure of planning raises; every part asks it
graph/       the joint graph, its sizes, and ways to describe its ops
rules/       what the backward pass must not recompute or read again
stock/       checks on PyTorch's own setting, activation_memory_budget
settings.py  the budgets as the user wrote them; several parts read them
device/      a device's capacity, meters, workspace and speed
costs/       the time and the workspace of one op
plan/        plans as data, their simulation, and the search and selection
backends/    check a plan against the code that will really run
chunking/    rewrites wide layers as loops over chunks of rows
report/      the log, the trade-off table and the wording of warnings
partition/   plans one graph while it is being compiled
runtime/     follows calls and steps, and shares a budget among graphs
hooks/       what PyTorch calls; no other part reads its config
"""
