"""Splits a long list of test cases between `make test` and `make test-slow`."""

import pytest


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def one_in(count, cases):
    """Every `count`th case is quick, from the first."""
    return [slow(case) if place % count else case for place, case in enumerate(cases)]
