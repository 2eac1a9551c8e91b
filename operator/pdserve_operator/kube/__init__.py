"""Talks to the API server, and remembers what it said."""
