"""Prefill, decode and colocated workers. Every module here is private."""
