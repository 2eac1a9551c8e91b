"""Decides which requests get pages, and what each step computes. It does no I/O and reads no clock."""
