"""The manifest, its rules, and what pdserve's processes say to each other. Imports no torch."""
