"""Kernels that read and write other ranks' memory.

Their ordering arguments use the terms of the PTX memory model. Two more facts come from CUDA: all that a kernel did
happens before what the next one does after `griddepcontrol.wait`, and a barrier orders its threads' accesses.
"""
