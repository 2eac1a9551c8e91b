"""Loads a worker, and computes its steps."""
