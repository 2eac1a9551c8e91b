"""Manages the process's device, cores, heap and background tasks."""
