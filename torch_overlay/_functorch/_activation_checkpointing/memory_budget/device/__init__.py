"""Everything that differs between the CPU and accelerators.

base.py                 the Device and Meter interfaces
cpu.py, accelerator.py  their implementations
lookup.py               finds the Device for a torch.device
workspace_formulas.py   estimates for kernels that cannot be run
peaks.py                exact peaks between two points, without disturbing the user's
expandable_segments.py  the CUDA allocator's setting that reduces fragmentation
"""
