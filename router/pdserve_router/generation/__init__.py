"""Admits a request, and runs its choices, whatever protocol it came in."""
