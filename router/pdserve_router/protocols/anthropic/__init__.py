"""Parses and renders Anthropic's Messages API."""
