"""A quick share of `python -m benchmarks.differential`."""

import pytest

from benchmarks.differential.checks import run

# Rounding that misled the scaling, breakdowns of HiGHS and Ipopt, and endless rays.
HARD = [153, 504, 716, 915, 956, 1273, 1302, 1356, 1454, 1539, 1979]


@pytest.mark.parametrize("seed", [*range(2, 58), *HARD])
def test_random_model_agrees_with_the_oracle(seed):
    assert run(seed).faults == []
