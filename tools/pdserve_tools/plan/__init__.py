"""Estimates the memory that a model needs, for `pdserve plan`."""
