"""Plans as plain data, and how good ones are found. Nothing here changes a graph.

plan.py        what a plan is, and what one call takes under it
simulation.py  predicts memory from the liveness of buffers
symbolic.py    the same simulation at any sizes
model.py       builds the simulation of a joint graph
candidates.py  ways to build a set of buffers to save
search.py      finds the sets that trade memory against time best
table.py       those sets for each variant of a graph, kept with its compiled code
select.py      the loop that picks a plan, has it checked, and tightens
request.py     what a compile is asked for, and what it answers
"""
