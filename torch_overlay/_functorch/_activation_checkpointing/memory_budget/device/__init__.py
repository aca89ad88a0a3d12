"""What we ask of a device and of its allocator.

peaks.py      exact peaks between any two points, without disturbing the user's
allocator.py  what the process can get, and keeping reserved memory near allocated
"""
