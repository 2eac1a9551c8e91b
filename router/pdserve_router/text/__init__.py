"""Converts between text and tokens: chat templates, grammars, detokenising and parsing replies."""
