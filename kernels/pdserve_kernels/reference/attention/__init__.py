"""Attention of each kind, and the caches that it reads."""
