"""Settings shared by the tests and by the examples in docstrings."""

import os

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

if "PYTEST_XDIST_WORKER" in os.environ:  # workers that each take every core slow one another down
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded(doctest_namespace):
    doctest_namespace.update(sf=sf, torch=torch)
    torch.manual_seed(0)
