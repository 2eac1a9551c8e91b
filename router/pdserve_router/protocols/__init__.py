"""The APIs that clients speak. Each is a parser and a renderer."""
