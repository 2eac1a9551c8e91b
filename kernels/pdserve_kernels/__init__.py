"""The ops that models compute with, and their implementations: in C, in Triton and in plain torch."""
