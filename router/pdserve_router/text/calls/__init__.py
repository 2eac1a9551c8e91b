"""Writes, parses and constrains tool calls, in each model's syntax."""
