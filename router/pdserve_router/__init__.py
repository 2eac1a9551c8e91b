"""The OpenAI-compatible front of a deployment. Every module here is private."""
