"""Inductor: a rough model for the search, and its own code for the check.

fusion.py          guesses which results never reach memory
constraints.py     what Inductor is asked to keep to
lowering.py        generates the code of one pass, but compiles no kernel
wrapper.py         loads that code without its kernels
dry_run.py         runs it on fake tensors, and counts the allocations
data_dependent.py  stands in for ops whose results depend on data
passes.py          does all that for both passes
backend.py         offers it to the planner
"""
