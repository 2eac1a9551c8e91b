"""Parses and renders OpenAI's Responses API, without stored state."""
