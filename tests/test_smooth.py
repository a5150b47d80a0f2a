import pickle

import numpy as np
import pyomo.environ as pyo
import pytest
from pyomo.environ import exp, log, sqrt

from pyomo_dro.scenarios.linear import Terms
from pyomo_dro.solvers.compiler.smooth import smooth_part, stacked_smooth_part

N = 7
RNG = np.random.default_rng(0)
DATA = np.column_stack([RNG.uniform(0.5, 2, N), RNG.normal(size=N)])  # a > 0, b of either sign

# x and y are positive, z is free.
CONVEX = {
    "square": lambda x, y, z, a, b: (b * x - z + a) ** 2,
    "product_as_square": lambda x, y, z, a, b: (b * x - z) * (2 * b * x - 2 * z),
    "quadratic_form": lambda x, y, z, a, b: 2 * x * x - 2 * x * z + z**2 + y * y,
    "quadratic_with_data": lambda x, y, z, a, b: (b**2 + a) * x**2 + 2 * b * x * z + z * z,
    "difference_of_squares": lambda x, y, z, a, b: 2 * x**2 + 2 * z**2 - (x + z) ** 2,
    "fourth_power": lambda x, y, z, a, b: (z - b) ** 4,
    "cube": lambda x, y, z, a, b: (x + a * y) ** 3,
    "negative_cube": lambda x, y, z, a, b: -((-x - a) ** 3),
    "fractional": lambda x, y, z, a, b: (x + a) ** 1.5 - y**0.3 + (x + y) ** -0.5,
    "exp": lambda x, y, z, a, b: a * exp(b * z + x**2) + 2**z + a**z,
    "log": lambda x, y, z, a, b: -log(a * x + sqrt(y)) - pyo.log10(y),
    "abs": lambda x, y, z, a, b: abs(z - b) + abs(x**2 + 1),
    "softplus": lambda x, y, z, a, b: log(1 + exp(-b * (a * x + z))),
    "shifted_softplus": lambda x, y, z, a, b: log(a + 3 * exp(z)),
    "sigmoid": lambda x, y, z, a, b: -log(1 / (1 + exp(-b * z))),
    "complement": lambda x, y, z, a, b: -log(1 - 1 / (1 + exp(-b * z))),
    "odds": lambda x, y, z, a, b: -log(exp(z) / (1 + exp(z))),
    "logsumexp": lambda x, y, z, a, b: log(exp(x) + a * exp(b * z) + exp(y**2)),
    "entropy": lambda x, y, z, a, b: x * log(x / a) + 2 * y * (log(y) - 1),
    "norm": lambda x, y, z, a, b: sqrt((x - b) ** 2 + a * z**2 + 1),
    "deviation": lambda x, y, z, a, b: (2 * x * x + x * z + z * z) ** 0.5,
    "quadratic_over_linear": lambda x, y, z, a, b: (z - b) ** 2 / (a * y + x),
    "reciprocal": lambda x, y, z, a, b: a / (x + y) + 1 / sqrt(x),
    "square_of_convex": lambda x, y, z, a, b: (exp(z) + x) ** 2,
}
NOT_CONVEX = {
    "bilinear": lambda x, y, z, a, b: x * y,
    "indefinite": lambda x, y, z, a, b: x * x + 2.0001 * x * z + z * z,
    "indefinite_in_small_units": lambda x, y, z, a, b: 1e9 * x * x - 1e-9 * z * z,
    "no_diagonal": lambda x, y, z, a, b: x * x + 1e-15 * x * z,
    "sign_by_sample": lambda x, y, z, a, b: b * x**2,
    "indefinite_in_one_sample": lambda x, y, z, a, b: x**2 + 4 * b * x * z + z * z,
    "cube": lambda x, y, z, a, b: z**3,
    "cube_by_sample": lambda x, y, z, a, b: (x + b) ** 3,
    "reciprocal": lambda x, y, z, a, b: 1 / z,
    "inverse_square": lambda x, y, z, a, b: z**-2,
    "double_well": lambda x, y, z, a, b: (z**2 - 1) ** 2,
    "abs_of_convex": lambda x, y, z, a, b: abs(z**2 - 1),
    "bell": lambda x, y, z, a, b: exp(-(z**2)),
    "log": lambda x, y, z, a, b: log(1 + z**2),
    "log_of_difference": lambda x, y, z, a, b: log(exp(x) - 1),
    "hyperbola": lambda x, y, z, a, b: sqrt(z**2 - 1),
    "root": lambda x, y, z, a, b: sqrt(z**2 + x),
    "split_domain": lambda x, y, z, a, b: (z**2 - 1) ** 1.5,
    "ratio": lambda x, y, z, a, b: x**2 / z,
    "ratio_of_linear": lambda x, y, z, a, b: x / y,
    "cross_entropy": lambda x, y, z, a, b: x * log(y),
    "negative_entropy": lambda x, y, z, a, b: -x * log(x),
    "sigmoid": lambda x, y, z, a, b: 1 / (1 + exp(z)),
    "sine": lambda x, y, z, a, b: pyo.sin(z),
    "variable_power": lambda x, y, z, a, b: x**y,
}


@pytest.fixture
def m():
    m = pyo.ConcreteModel()
    m.x = pyo.Var(within=pyo.NonNegativeReals)
    m.y = pyo.Var(bounds=(0, 10))
    m.z = pyo.Var()
    m.a = pyo.Param(mutable=True, initialize=1)
    m.b = pyo.Param(mutable=True, initialize=1)
    return m


def nonlinear_terms(expr, columns):
    terms = Terms(columns)
    assert not np.any(terms.add(expr)) and not terms.variables
    return terms.nonlinear


def compiled(m, formula, written_out=False):
    column_of = {id(m.z): 2, id(m.x): 0, id(m.y): 1}
    if written_out:
        terms = [nonlinear_terms(formula(m.x, m.y, m.z, *row), {}) for row in DATA.tolist()]
        return stacked_smooth_part(terms, column_of)
    columns = {id(m.a): DATA[:, 0], id(m.b): DATA[:, 1]}
    terms = nonlinear_terms(formula(m.x, m.y, m.z, m.a, m.b), columns)
    return smooth_part(terms, column_of, columns, N)


def differences(function, point, step=1e-6):
    moves = step * np.eye(len(point))
    return np.array([(function(point + d) - function(point - d)) / (2 * step) for d in moves]).T


@pytest.mark.parametrize("written_out", [False, True])
@pytest.mark.parametrize("name", CONVEX)
def test_values_and_derivatives(m, name, written_out):
    formula = CONVEX[name]
    loss = pickle.loads(pickle.dumps(compiled(m, formula, written_out)))
    point, weights = np.array([0.7, 1.3, -0.4]), np.linspace(0, 1, N)

    def exact(point):
        return np.array([formula(*point.tolist(), *row) for row in DATA.tolist()])

    def gradient(point):
        loss.at(point)
        return loss.gradient(weights)

    hessian = differences(gradient, point)
    assert loss.at(point) == pytest.approx(exact(point), rel=1e-12)
    assert loss.jacobian() == pytest.approx(differences(exact, point), rel=1e-6, abs=1e-7)
    assert loss.gradient(weights) == pytest.approx(weights @ loss.jacobian())
    assert loss.hessian(weights) == pytest.approx(hessian, rel=1e-6, abs=1e-7)
    assert np.linalg.eigvalsh(hessian).min() > -1e-6


@pytest.mark.parametrize("written_out", [False, True])
@pytest.mark.parametrize("name", NOT_CONVEX)
def test_nothing_is_claimed_without_proof(m, name, written_out):
    assert compiled(m, NOT_CONVEX[name], written_out) is None


def test_recourse_variables_are_not_compiled(m):
    assert smooth_part([(1.0, m.z**2)], {id(m.x): 0}, {}, 1) is None


def test_softplus_does_not_overflow(m):
    loss = compiled(m, lambda x, y, z, a, b: log(1 + exp(b * z)))
    assert loss.at(np.array([0, 0, 1e6])) == pytest.approx(np.maximum(1e6 * DATA[:, 1], 0))
    assert loss.jacobian()[:, 2] == pytest.approx(np.maximum(DATA[:, 1], 0))
    assert not loss.hessian(np.ones(N)).any()


def test_outside_the_domain(m):
    loss = compiled(m, lambda x, y, z, a, b: -log(a + b * z))
    point = np.array([0, 0, 3.0])
    inside = DATA @ [1, 3] > 0
    assert 0 < inside.sum() < N
    assert (np.isfinite(loss.at(point)) == inside).all()
    assert np.isfinite(loss.gradient(inside * 1.0)).all()
    rows, sides = loss.domain()
    worst = np.argmin(DATA @ [1, 3])
    assert rows[0] == pytest.approx([0, 0, DATA[worst, 1]])
    assert sides[0] == pytest.approx(-DATA[worst, 0])
    assert (rows @ point < sides).all()
    loss.at(np.zeros(3))
    assert loss.domain()[0].shape == (0, 3)


def test_edges_of_closed_domains_have_finite_slopes(m):
    loss = compiled(m, lambda x, y, z, a, b: x * log(x) - sqrt(y) + sqrt(z**2))
    assert not loss.at(np.zeros(3)).any()
    slopes = loss.gradient(np.ones(N) / N)
    assert np.isfinite(loss.hessian(np.ones(N))).all()
    for step in (1e-9, 1e-3, 1.0):
        assert loss.at(np.full(3, step))[0] >= slopes.sum() * step


def test_scenarios_of_different_shapes(m):
    terms = [[(1.0, m.x**2)], [], [(2.0, exp(m.z))], [(3.0, (m.z - 1) ** 2)]]
    loss = stacked_smooth_part(terms, {id(m.x): 0, id(m.z): 1})
    assert loss.at(np.array([2.0, 0.0])) == pytest.approx([4, 0, 2, 3])
    assert loss.jacobian() == pytest.approx(np.array([[4, 0], [0, 0], [0, 2], [0, -6]]))
    assert loss.hessian(np.ones(4)) == pytest.approx(np.diag([2, 8]))
