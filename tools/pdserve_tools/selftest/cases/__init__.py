"""Seeded cases that hold each op to the reference, for `pdserve selftest` and the tests alike."""
