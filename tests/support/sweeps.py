"""Splits a test's cases between `make test` and `make test-all`."""

import pytest


def sweep(cases, *, default):
    """`cases` for `parametrize`, all marked exhaustive but those in `default`. A tuple holds several arguments."""
    cases = list(cases)
    assert default
    assert all(case in cases for case in default), "a default case is not among the cases"
    return [case if case in default else slow(*case if isinstance(case, tuple) else [case]) for case in cases]


def slow(*values, **options):
    """One case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)


# For a test that takes the `implementation` fixture, where `make test` need not run both.
xla_by_default = pytest.mark.parametrize("implementation", ["xla", slow("mosaic")], indirect=True)
kernels_by_default = pytest.mark.parametrize("implementation", [slow("xla"), "mosaic"], indirect=True)
