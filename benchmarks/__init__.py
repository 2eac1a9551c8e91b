"""Measures pdserve, alone or beside llama.cpp. Run `python -m benchmarks --help`."""
