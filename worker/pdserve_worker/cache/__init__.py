"""Holds the KV cache: its memory, who owns its pages, and the prefix cache."""
