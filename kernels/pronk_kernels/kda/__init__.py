"""Kimi delta attention (KDA): linear attention with a delta rule and a forget gate on each key channel."""
