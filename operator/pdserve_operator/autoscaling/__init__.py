"""Sizes the pools for `spec.autoscaling`."""
