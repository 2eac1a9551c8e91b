"""Attention kernels of each kind, and those that fill and index their caches."""
