"""Runs steps on one rank's device."""
