"""The HTTP routes, and what every request passes through."""
