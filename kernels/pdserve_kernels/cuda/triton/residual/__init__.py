"""Kernels that mix or add to the residual: hyper-connections, attention residuals and Engram."""
