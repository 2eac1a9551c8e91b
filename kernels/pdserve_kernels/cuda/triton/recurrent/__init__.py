"""Kernels of the layers that keep a recurrent state."""
