"""Attention over the paged cache, and linear attention over slot state."""
