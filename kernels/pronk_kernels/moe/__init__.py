"""Mixture-of-experts routing and expert layers."""
