"""Every use of Pyomo's private API.

Some are here for speed, and the rest because Pyomo has no public way.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeAlias
from weakref import ref

from pyomo.core.base.constraint import ConstraintData
from pyomo.core.base.var import ScalarVar, VarData
from pyomo.core.expr.numeric_expr import MonomialTermExpression, SumExpression
from pyomo.core.staleflag import StaleFlagManager
from pyomo.opt import OptSolver

from pyomo_dro.labels import index_parts

Expression: TypeAlias = Any  # a Pyomo expression, component or number
Variable: TypeAlias = Any  # a VarData

# The fields of a variable.
LOWER, UPPER, DOMAIN, FIXED = "_lb", "_ub", "_domain", "_fixed"
SIDES = (LOWER, UPPER)
# What a variable or a Param, a constraint, and a named expression hold.
VALUE, RELATION, BODY = "_value", "_expr", "_arg"

# What Pyomo and `record_of` read of a model to name its variables and to find its record.
NAMING_ATTRIBUTES = frozenset(
    {"name", "local_name", "getname", "model", "parent_block", "parent_component", "_name"}
    | {"_parent", "_component", "is_constructed", "_constructed", "private_data", "_private_data"}
)

is_fixed = attrgetter(FIXED)
# As they were given, with their Params, or None. The public accessors work out the domain's
# bounds anew for each variable, 20 times slower.
given_bounds = attrgetter(*SIDES)
given_state = attrgetter(DOMAIN, *SIDES, FIXED)
stored_index = attrgetter("_index")  # `index()` also checks that the entry is still in its place


def have_one_state(variables: Iterable[Variable]) -> bool:
    """A quick test: all are free, with the very same objects for their domains and bounds."""
    rest = iter(variables)
    domain, lower, upper, fixed = given_state(next(rest))
    for v in rest:
        if v._domain is not domain or v._lb is not lower or v._ub is not upper or v._fixed:
            return False
    return not fixed


class SumReader(ABC):
    """The hot loop of reading a model, which `variable.fixed` would make a quarter slower."""

    variables: list[Variable]
    coefs: list[Any]

    @abstractmethod
    def scaled(self, scale: Any, constant: Expression) -> Any: ...

    @abstractmethod
    def add_to(self, constant: Any, expr: Expression, scale: Any) -> Any: ...

    def add_sum(self, args: Iterable[Expression], scale: Any) -> Any:
        """Add scale * the sum of the args, and return its constant part."""
        constant, variables, coefs = 0.0, self.variables, self.coefs
        for arg in args:
            kind = arg.__class__
            if kind is MonomialTermExpression:
                coef, variable = arg.args
                plain = coef.__class__ is float or coef.__class__ is int
                coef = scale * coef if plain else self.scaled(scale, coef)
            elif kind is VarData or kind is ScalarVar:
                coef, variable = scale, arg
            else:
                plain = kind is float or kind is int
                constant = constant + scale * arg if plain else self.add_to(constant, arg, scale)
                continue
            if variable._fixed:
                constant = constant + self.scaled(coef, variable)
            else:
                variables.append(variable)
                coefs.append(coef)
        return constant


def set_given_bounds(variable: Variable, lower: Expression, upper: Expression) -> None:
    variable._lb, variable._ub = lower, upper


def set_values(variables: Iterable[Variable], values: Iterable[float]) -> None:
    """As `set_value` with no validation, for a solution: none of the variables is stale after."""
    flag = StaleFlagManager.get_flag(0)
    for variable, value in zip(variables, values, strict=True):
        if variable.__class__ is VarData or variable.__class__ is ScalarVar:
            variable._value = value
            variable._stale = flag
        else:  # a Disjunct's binary, for one, also sets its Boolean
            variable.set_value(value, skip_validation=True)


def apply_operation(node: Expression, args: Sequence[Any]) -> Any:
    """The node's operation on other arguments."""
    return node._apply_operation(args)


def sealed(expr: Expression) -> Expression:
    """The user's expression, made safe to add to.

    Pyomo appends a new term to a sum's own list, unless that has grown already. A variable of ours
    would stay hidden there, and once it was gone, the model could no longer be cloned.
    """
    if isinstance(expr, SumExpression) and len(expr._args) == expr._nargs:
        expr._args.append(0)
    return expr


def components_in(block: Any) -> list[Any]:
    """The block's own components in order, ten times as fast as `component_objects`."""
    return [component for component, _ in block._decl_order if component is not None]


def components_by_kind(block: Any, ctype: type) -> list[Any]:
    """Those of the block's own components that are of this kind, which Pyomo keeps in a chain."""
    found, position = [], block._ctypes[ctype][0] if ctype in block._ctypes else None
    while position is not None:
        component, position = block._decl_order[position]
        if component is not None:
            found.append(component)
    return found


def entries_of(component: Any) -> dict[Any, Any]:
    """An indexed component's entries, by their keys as they were stored."""
    return component._data


def put_copy(component: Any, key: Any, original: Variable) -> Variable:
    """A variable like `original` at `component[key]`, without Pyomo's checks of the key."""
    twin = component._data[key] = VarData.copy(original)
    twin._component, twin._index = ref(component), key
    return twin


def put_row(component: Any, key: Any, relation: Expression) -> Any:
    row = component._data[key] = ConstraintData(relation, component)
    row._index = key
    return row


def _of_original(name: str) -> Any:
    return property(
        lambda view: None if name in view.hidden else getattr(view.original, name),
        lambda view, value: setattr(view.original, name, value),
    )


class VariableView(VarData):
    """A variable with some of its limits hidden. It shares the original's name and value."""

    __slots__ = ("hidden", "original")
    _lb, _ub, _fixed, _domain = map(_of_original, ("_lb", "_ub", "_fixed", "_domain"))
    _value, _stale = map(_of_original, ("_value", "_stale"))
    _component, _index = map(_of_original, ("_component", "_index"))

    def __init__(self, original: Variable, hidden: Iterable[str]) -> None:
        self.original, self.hidden = original, tuple(hidden)

    def index(self) -> Any:
        return self.original.index()

    def getname(self, *args: Any, **options: Any) -> Any:
        return self.original.getname(*args, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return VariableView, (self.original, self.hidden)

    def __deepcopy__(self, memo: dict[int, Any]) -> VariableView:
        return VariableView(copy.deepcopy(self.original, memo), self.hidden)


def pyomo_note(block: Any, scope: str, name: str) -> Any:
    """A map that a transformation left on a block. Its own accessors log each missing key."""
    return getattr((getattr(block, "_private_data", None) or {}).get(scope), name, {})


def relaxed_domains(block: Any) -> Iterable[tuple[Variable, Any]]:
    """The variables that core.relax_integer_vars has relaxed, each with its domain before."""
    return getattr(block, "_relaxed_integer_vars", {}).get(None, {}).values()


def bounds_as_constructed(variable: Variable) -> tuple[Expression, Expression]:
    """What bounds= gives for the variable."""
    rule = variable.parent_component()._rule_bounds
    return (rule and rule(variable.parent_block(), variable.index())) or (None, None)


def piecewise_values(block: Any) -> list[Expression]:
    """A Piecewise entry's values at its breakpoints, as the user gave them."""
    piecewise, index = block.parent_component(), block.index()
    rule = getattr(piecewise._f_rule, "_fcn", piecewise._f_rule)
    if isinstance(rule, Mapping):
        rule = rule[index]
    if not callable(rule):
        return list(rule)
    return [
        rule(piecewise.parent_block(), *index_parts(index), point) for point in block._domain_pts
    ]


def options_from_text(text: str) -> dict[str, Any]:
    """Solver options as Pyomo reads them from "name=value name=value"."""
    return OptSolver._options_string_to_dict(text)


def solver_log(solver: Any) -> str:
    """What a solver executable printed in its last run."""
    return vars(solver).get("_log") or ""


def solution_file(solver: Any) -> str | None:
    """Where a solver executable was to write its last solution."""
    return vars(solver).get("_soln_file")


def attach_symbols(results: Any, solution: Any, symbols: Any) -> None:
    """Lets `model.solutions.load_from` find the solution's components in this SymbolMap."""
    solution._cuid, results._smap = False, symbols
