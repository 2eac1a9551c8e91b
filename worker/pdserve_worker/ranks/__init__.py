"""Runs a worker as several processes, its ranks. Rank 0 leads, and the others follow its commands."""
