"""Splits a model over ranks, and runs the collectives between them."""
