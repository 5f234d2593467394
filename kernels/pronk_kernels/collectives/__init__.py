"""Kernels that read and write other ranks' memory.

Their ordering arguments use the terms of the PTX memory model. They assume three things that it does not state:

- The ranks' mappings of one buffer count as one address in one program.
- All that a kernel did happens before what the next does after `griddepcontrol.wait`, for other GPUs too.
- Every GPU starts a grid's blocks in the same order. If not, or with too few SMs, a wait can run out of patience.
"""
