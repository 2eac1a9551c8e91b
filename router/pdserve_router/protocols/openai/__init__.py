"""Parses and renders OpenAI's chat completions and text completions."""
