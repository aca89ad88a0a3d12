"""What happens while the script runs: which plan each call gets, and why.

For both kinds of budget:

recompile.py           compiles a graph again, without tracing it again
graph.py               a graph's compiled plans, and the policy for sizes that vary
tracker.py             follows each call from its forward to its backward pass
allocation.py          shares a limit among graphs: a pure function

For activation_peak_memory_budget:

peak_budget.py         picks a plan for each call, and warns of what no plan covers

For the budget of a whole run, to measure it:

limit.py               the bytes that may be reserved, and those that plans may use
snapshot.py            finds the tensors that are alive, and what they are for
steps.py               decides where a step ends
recorder.py            measures a step, from each unit to the next
timeline.py            turns measurements into figures that hold under any plan
monitor.py             keeps the highest figures, and words the warnings
placement.py           decides which weights and gradients live on the host
optimizer_steps.py     does the same for an optimizer's state, as it steps
offloading.py          does the same for what compiled calls have saved
state.py               holds all of those, and the stage that the run is in

To plan its compiled graphs:

first_request.py       what a graph is asked for before any step has been measured
sharing.py             gives graphs faster plans, and has them compiled and checked
graph_planner.py       gives each call its plan

To plan its uncompiled code:

call_sizes.py          notices that a call is larger than any measured
eager_profile.py       turns measurements into a plan: a pure function
script_checkpoints.py  decides which of the script's checkpoints may be skipped
eager_planner.py       runs each call on the tape, or as it is

To run it:

judge.py               picks the remedy for a step that is over the limit
report.py              what torch.compiler.memory_report returns
memory_report.py       works out that report
controller.py          decides when to measure and when to plan
out_of_memory.py       adds a note to the error
"""
