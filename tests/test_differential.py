"""A quick share of `python -m benchmarks.differential`."""

import pytest

from benchmarks.differential.checks import run

# Rounding that misled the scaling, breakdowns of HiGHS and Ipopt, and endless rays.
HARD = [153, 504, 716, 792, 915, 956, 1273, 1302, 1356, 1539, 1979, 2013, 2375, 2605, 2954]
HARD += [1151, 5389]  # a moving cost behind a variable; an LP that defeats every method


@pytest.mark.parametrize("seed", [*range(2, 58), *HARD])
def test_random_model_agrees_with_the_oracle(seed):
    assert run(seed).faults == []
