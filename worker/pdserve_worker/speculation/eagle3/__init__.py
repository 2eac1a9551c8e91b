"""EAGLE-3: a small decoder that reads three of the target's layers, and runs as an MTP layer does."""
