"""The one product kernel, for dense and grouped; block FP8, MXFP8, FP4 and bf16.

A block stays on its SM and takes tile after tile. Its warps have fixed jobs, and meet at a ring of stages in shared
memory: one warp loads weights by TMA, four load rows of activations, one fences the rows that those copied without
TMA, and one or two warpgroups multiply and store. The loaders run ahead across tiles, so a short K costs no more
latency than a long one.
"""
