"""The ranks that share a model, and their collectives."""
