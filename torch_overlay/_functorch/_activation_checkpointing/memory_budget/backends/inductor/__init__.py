"""Inductor: a rough model for the search, and its own code for the last word.

fusion.py    which results never reach memory
schedule.py  what Inductor is asked to keep to
lowering.py  generates the code of both passes, but compiles no kernel
dry_run.py   runs that code on fake tensors, and watches the allocations
backend.py   puts them together
"""
