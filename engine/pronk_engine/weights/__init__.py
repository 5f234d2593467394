"""Reads each rank's slices of a checkpoint, or draws dummy ones."""
