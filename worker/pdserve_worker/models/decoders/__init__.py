"""The families that are a `Decoder`, each in one file."""
