"""Generates the reference pages from the code. `make docs` writes them, and a test checks them."""
