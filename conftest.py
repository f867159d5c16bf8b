"""Settings shared by the tests and by the examples in docstrings."""

import pytest
import torch
from hypothesis import HealthCheck, settings

import sparsefn as sf

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace):
    doctest_namespace.update(sf=sf, torch=torch)
    torch.manual_seed(0)
