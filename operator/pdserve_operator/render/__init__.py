"""Renders a spec as Kubernetes objects. Nothing here does I/O."""
