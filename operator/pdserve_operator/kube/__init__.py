"""Calls the API server, and caches its objects."""
