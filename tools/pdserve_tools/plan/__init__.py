"""Estimates a deployment's memory and simulates its fleet, for `pdserve plan` and `pdserve profile`."""
