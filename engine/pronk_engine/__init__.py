"""Batched generation over token ids."""
