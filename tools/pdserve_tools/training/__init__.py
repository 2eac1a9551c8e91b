"""Trains a DSpark draft on a target's own answers."""
