"""Hopper kernels in Triton, each beside a torch reference that serves the CPU."""
