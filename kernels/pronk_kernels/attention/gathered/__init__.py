"""Absorbed sparse attention: each token gathers its own rows, and a row is every head's key and value.

A block stays on its SM and takes item after item: a token, or a split of its rows if tokens are few. Its four
warpgroups meet at a ring of stages in shared memory. One fills the stages, 64 rows at a time. One scores them. Two sum
them by those weights, half of the channels each. So neither the softmax nor the gather stops the tensor cores.

An MMA's left side is 64 tall. With fewer heads than that, both products are transposed, and nothing is padded.
"""

from pronk_kernels.attention.gathered.rows import sparse_attention

__all__ = ["sparse_attention"]
