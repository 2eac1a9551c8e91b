"""Runs the model on a batch, and samples tokens from the result."""
