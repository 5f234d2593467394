"""Reads each rank's shard of a checkpoint, or draws a dummy one."""
