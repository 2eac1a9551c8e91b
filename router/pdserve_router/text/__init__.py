"""Text in and out: chat templates, tokenising, detokenising and stop strings."""
