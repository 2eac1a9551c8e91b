"""Reads a checkpoint's config, tensors and tokenizer files."""
