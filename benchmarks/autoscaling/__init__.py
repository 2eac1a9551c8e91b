"""Compares the autoscaler with fixed fleets and with KEDA, on simulated days."""
