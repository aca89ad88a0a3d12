"""What happens while the script runs: which plan each call gets, and why.

For both kinds of budget:

recompile.py      compiles a graph again, without tracing it again
tracker.py        follows each call from its forward to its backward pass
graph.py          a graph's compiled plans, and the policy for sizes that vary
allocation.py     shares a limit among graphs: a pure function

For activation_peak_memory_budget:

peak_budget.py    picks a plan for each call, and warns of what no plan covers

For the budget of a whole run:

limit.py          the bytes that may be reserved, and how many of them plans may use
snapshot.py       finds the tensors that are alive, and what they are for
first_request.py  what a graph is asked for before any step has been measured
steps.py          decides where a step ends
recorder.py       measures a step, from each call to the next
timeline.py       turns measurements into figures that hold under any plan
sharing.py        gives graphs faster plans, and has them compiled and checked
offloading.py     moves to the host what the lowest plans have no room for
memory_report.py  what torch.compiler.memory_report returns
monitor.py        keeps the highest figures, and words the warnings
judge.py          picks the remedy for a step that is over the limit
controller.py     decides when to measure and when to plan
out_of_memory.py  adds a note to the error
"""
