"""The best recourse of every scenario at one decision, with its losses and cuts."""

from pyomo_dro.engine.oracles.bunching import Bunching
from pyomo_dro.engine.oracles.component import RecourseSolver
from pyomo_dro.engine.oracles.knapsack import MeritOrder
from pyomo_dro.engine.oracles.rounding import Rounding

# Each component of the recourse goes to the first that suits it. `Simplex` takes the rest together.
SOLVERS: list[type[RecourseSolver]] = [Rounding, MeritOrder, Bunching]
