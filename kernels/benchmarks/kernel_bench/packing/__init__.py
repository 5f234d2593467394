"""Cuts the peers' wheels down to what the benchmarks load. Each family has `WHEELS` and `fill(wheels, tree)`."""
