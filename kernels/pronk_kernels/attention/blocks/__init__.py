"""MiniMax's sparse attention: for each token, each KV head attends to a few aligned blocks of its sequence.

The references take any block size. For the kernels a block is a page. FP8 caches hold plain E4M3, with no scales.
"""

from pronk_kernels.attention.blocks.attend import block_attention
from pronk_kernels.attention.blocks.select import select_blocks

__all__ = ["block_attention", "select_blocks"]
