"""`make test` runs the seeded profile; `make verify` runs the long one, freshly seeded."""

import os

import pytest
from hypothesis import HealthCheck, settings

# The first example of a run compiles the kernels, so no example has a deadline.
common = settings(deadline=None, suppress_health_check=[HealthCheck.too_slow], print_blob=True)
settings.register_profile("seeded", common, max_examples=100, derandomize=True, database=None)
settings.register_profile("few", settings.get_profile("seeded"), max_examples=10)  # for coverage
settings.register_profile("long", common, max_examples=int(os.environ.get("EXAMPLES", "5000")))
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


@pytest.fixture(autouse=True)
def sparse_stays_sparse(monkeypatch):
    """Most test tables have few zeros, so they would be made dense and miss the sparse code."""
    monkeypatch.setattr("msvm_numba._DENSE_SHARE", 1)
