"""Who gets pages and rows, and when. Nothing here does I/O or reads a clock."""
