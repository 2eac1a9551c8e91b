"""Tracks the workers, pairs them, and moves a request to another pair when one fails."""
