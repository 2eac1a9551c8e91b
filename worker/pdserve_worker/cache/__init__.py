"""The paged pool, and who owns its pages."""
