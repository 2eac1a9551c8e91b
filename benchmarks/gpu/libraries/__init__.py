"""Times our hot kernels beside libraries that do the same work."""
