"""A convex nonlinear loss, evaluated and differentiated over all samples at once.

A loss is a small tree whose leaves are affine maps. Samples run along the last axis of every
array, and that axis has length 1 where a node holds no data. Inside the tree, NaN marks a sample
that is outside the domain.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from pyomo_dro.arrays import Floats, Ints

# A closed domain, such as that of a square root, forgives this much rounding.
ROUNDING = 1e-10
# Where the slope is infinite on the domain's edge, it is taken this far inside.
EDGE = 1e-18


class Node(ABC):
    """A function of x[columns], which ascend. Derivatives are those at the latest `at`."""

    columns: Ints
    children: Sequence[Node] = ()

    @abstractmethod
    def at(self, x: Floats) -> Floats: ...

    @abstractmethod
    def slopes(self) -> Floats:
        """Columns x samples."""

    @abstractmethod
    def add_gradient(self, weights: Floats, total: Floats) -> None: ...

    @abstractmethod
    def add_hessian(self, weights: Floats, total: Floats) -> None: ...

    def outside(self) -> Iterator[tuple[Node, Floats]]:
        """Concave nodes that must be positive and are not, each with its values."""
        for child in self.children:
            yield from child.outside()


class Affine(Node):
    def __init__(self, columns: Ints, matrix: Floats, offset: Floats) -> None:
        self.columns, self.matrix, self.offset = columns, matrix, offset

    def at(self, x: Floats) -> Floats:
        return x[self.columns] @ self.matrix + self.offset

    def slopes(self) -> Floats:
        return self.matrix

    def add_gradient(self, weights: Floats, total: Floats) -> None:
        total[self.columns] += self.matrix @ _pooled(weights, self.matrix)

    def add_hessian(self, weights: Floats, total: Floats) -> None:
        pass


class Quadratic(Node):
    """(x, 1)' matrix (x, 1), for a symmetric matrix."""

    def __init__(self, columns: Ints, matrix: Floats) -> None:
        self.columns, self.matrix = columns, matrix

    def at(self, x: Floats) -> Floats:
        point = np.append(x[self.columns], 1.0)
        self._half = np.tensordot(point, self.matrix, 1)
        return point @ self._half

    def slopes(self) -> Floats:
        return 2 * self._half[:-1]

    def add_gradient(self, weights: Floats, total: Floats) -> None:
        total[self.columns] += self.slopes() @ _pooled(weights, self.matrix)

    def add_hessian(self, weights: Floats, total: Floats) -> None:
        block = self.matrix[:-1, :-1] @ _pooled(weights, self.matrix)
        total[np.ix_(self.columns, self.columns)] += 2 * block


class Composite(Node):
    """A function of other nodes. `partials` holds its derivative in each of them."""

    def __init__(self, children: Sequence[Node]) -> None:
        self.children = children
        self.columns = np.unique(np.concatenate([child.columns for child in children]))
        self._places = [np.searchsorted(self.columns, child.columns) for child in children]

    @abstractmethod
    def partials(self) -> Sequence[Floats]: ...

    def add_curvature(self, weights: Floats, total: Floats) -> None:
        """Add the part of the Hessian that this node's own second derivatives give."""

    def slopes(self) -> Floats:
        parts = [
            p * child.slopes() for p, child in zip(self.partials(), self.children, strict=True)
        ]
        if len(parts) == 1:
            return parts[0]
        total = np.zeros((len(self.columns), max(part.shape[1] for part in parts)))
        for places, part in zip(self._places, parts, strict=True):
            total[places] += part
        return total

    def add_gradient(self, weights: Floats, total: Floats) -> None:
        for partial, child in zip(self.partials(), self.children, strict=True):
            child.add_gradient(weights * partial, total)

    def add_hessian(self, weights: Floats, total: Floats) -> None:
        self.add_curvature(weights, total)
        for partial, child in zip(self.partials(), self.children, strict=True):
            if not isinstance(child, Affine):
                child.add_hessian(weights * partial, total)


class Sum(Composite):
    def __init__(self, factors: Sequence[Floats], children: Sequence[Node]) -> None:
        super().__init__(children)
        self.factors = factors

    def at(self, x: Floats) -> Floats:
        total = self.factors[0] * self.children[0].at(x)
        for factor, child in zip(self.factors[1:], self.children[1:], strict=True):
            total = total + factor * child.at(x)
        return total

    def partials(self) -> Sequence[Floats]:
        return self.factors


class Product(Composite):
    def at(self, x: Floats) -> Floats:
        self._left, self._right = (child.at(x) for child in self.children)
        return self._left * self._right

    def partials(self) -> Sequence[Floats]:
        return _finite(self._right), _finite(self._left)

    def add_curvature(self, weights: Floats, total: Floats) -> None:
        left, right = self.children
        _add_outer(weights, left, right, total)
        _add_outer(weights, right, left, total)


class LogSumExp(Composite):
    def at(self, x: Floats) -> Floats:
        exponents = np.stack(np.broadcast_arrays(*(child.at(x) for child in self.children)))
        largest = exponents.max(axis=0)
        shares = np.exp(exponents - largest)
        total = shares.sum(axis=0)
        self._shares = _finite(shares / total)
        return largest + np.log(total)

    def partials(self) -> Sequence[Floats]:
        return list(self._shares)

    def add_curvature(self, weights: Floats, total: Floats) -> None:
        for share, child in zip(self._shares, self.children, strict=True):
            _add_outer(weights * share, child, child, total)
        _add_outer(-weights, self, self, total)


class Curve(Composite):
    """A function of one argument. With `positive`, its domain ends where the argument is 0."""

    positive = False

    def __init__(self, child: Node) -> None:
        super().__init__([child])

    @abstractmethod
    def value(self, u: Floats) -> Floats: ...

    @abstractmethod
    def first(self, u: Floats) -> Floats: ...

    @abstractmethod
    def second(self, u: Floats) -> Floats: ...

    def at(self, x: Floats) -> Floats:
        self._given = self._u = self.children[0].at(x)
        self._first: Floats | None = None
        if self.positive and not self._u.min() > 0:
            self._u = np.where(self._u < -ROUNDING, np.nan, np.maximum(self._u, 0.0))
        self._value = self.value(self._u)
        return self._value

    def partials(self) -> Sequence[Floats]:
        if self._first is None:
            self._first = _finite(self.first(self._u))
        return (self._first,)

    def add_curvature(self, weights: Floats, total: Floats) -> None:
        child = self.children[0]
        _add_outer(weights * _finite(self.second(self._u)), child, child, total)

    def outside(self) -> Iterator[tuple[Node, Floats]]:
        yield from super().outside()
        if self.positive:
            failed = (self._given <= 0) & ~np.isfinite(self._value)
            if failed.any():
                yield self.children[0], np.where(failed, self._given, np.inf)


class Exp(Curve):
    def value(self, u: Floats) -> Floats:
        return np.exp(u)

    def first(self, u: Floats) -> Floats:
        return self._value

    second = first


class Log(Curve):
    positive = True

    def value(self, u: Floats) -> Floats:
        return np.log(u)

    def first(self, u: Floats) -> Floats:
        return 1 / u

    def second(self, u: Floats) -> Floats:
        return -1 / u**2


class Abs(Curve):
    def value(self, u: Floats) -> Floats:
        return np.abs(u)

    def first(self, u: Floats) -> Floats:
        return np.sign(u)

    def second(self, u: Floats) -> Floats:
        return np.zeros(1)


class Softplus(Curve):
    """log(1 + exp(u)), in a form that cannot overflow."""

    def value(self, u: Floats) -> Floats:
        self._small = np.exp(-np.abs(u))
        return np.maximum(u, 0.0) + np.log1p(self._small)

    def first(self, u: Floats) -> Floats:
        return np.where(u > 0, 1.0, self._small) / (1 + self._small)

    def second(self, u: Floats) -> Floats:
        return self._small / (1 + self._small) ** 2


class Entropy(Curve):
    """u log u."""

    positive = True

    def value(self, u: Floats) -> Floats:
        return u * np.log(np.where(u == 0, 1.0, u))

    def first(self, u: Floats) -> Floats:
        return 1 + np.log(np.maximum(u, EDGE))

    def second(self, u: Floats) -> Floats:
        return 1 / np.maximum(u, EDGE)


class Power(Curve):
    def __init__(self, child: Node, exponent: float) -> None:
        super().__init__(child)
        self.exponent = exponent
        self.positive = exponent < 0 or exponent % 1 != 0

    def value(self, u: Floats) -> Floats:
        return u**self.exponent

    def first(self, u: Floats) -> Floats:
        return self.exponent * self._inside(u) ** (self.exponent - 1)

    def second(self, u: Floats) -> Floats:
        return self.exponent * (self.exponent - 1) * self._inside(u) ** (self.exponent - 2)

    def _inside(self, u: Floats) -> Floats:
        return np.where(u == 0, EDGE, u) if self.positive else u


class Norm(Curve):
    """The root of a sum of squares. At zero, the subgradient is zero."""

    def value(self, u: Floats) -> Floats:
        return np.sqrt(np.maximum(u, 0.0))

    def first(self, u: Floats) -> Floats:
        return 0.5 / self._value

    def second(self, u: Floats) -> Floats:
        return -0.25 / self._value**3


class SmoothLoss:
    """A convex loss for each of `size` samples, in `dimension` variables.

    Derivatives are those at the latest call of `at`. They mean nothing for a sample whose loss is
    infinite there, but stay finite, so a weight of zero removes it.
    """

    def __init__(self, parts: list[tuple[Ints | slice, Node]], size: int, dimension: int) -> None:
        self.parts, self.size, self.dimension = parts, size, dimension

    @np.errstate(all="ignore")
    def at(self, x: Floats) -> Floats:
        """Each sample's loss, infinite outside its domain."""
        self._x = np.array(x, dtype=float)
        losses = np.zeros(self.size)
        for samples, node in self.parts:
            losses[samples] = node.at(self._x)
        losses[~np.isfinite(losses)] = np.inf
        return losses

    @np.errstate(all="ignore")
    def gradient(self, weights: Floats) -> Floats:
        total = np.zeros(self.dimension)
        for samples, node in self.parts:
            node.add_gradient(weights[samples], total)
        return total

    @np.errstate(all="ignore")
    def jacobian(self) -> Floats:
        """Samples x variables."""
        if len(self.parts) == 1:
            samples, node = self.parts[0]
            if isinstance(samples, slice) and len(node.columns) == self.dimension:
                return np.broadcast_to(node.slopes(), (self.dimension, self.size)).T
        total = np.zeros((self.dimension, self.size))
        for samples, node in self.parts:
            rows = node.columns if isinstance(samples, slice) else node.columns[:, None]
            total[rows, samples] = node.slopes()
        return total.T

    @np.errstate(all="ignore")
    def hessian(self, weights: Floats) -> Floats:
        total = np.zeros((self.dimension, self.dimension))
        for samples, node in self.parts:
            node.add_hessian(weights[samples], total)
        return total

    @np.errstate(all="ignore")
    def domain(self, most: int = 5) -> tuple[Floats, Floats]:
        """Rows A x >= b that hold throughout the domain, and that the latest x violates most.

        A logarithm or a negative power needs its row to hold strictly, so a row may also be one
        that x meets exactly. Each function gives at most `most` rows.
        """
        rows, sides = [], []
        for _, root in self.parts:
            for node, values in root.outside():
                slopes = np.broadcast_to(node.slopes(), (len(node.columns), len(values)))
                for sample in np.argsort(values)[:most]:
                    if np.isfinite(values[sample]):
                        row = np.zeros(self.dimension)
                        row[node.columns] = slopes[:, sample]
                        rows.append(row)
                        sides.append(row @ self._x - values[sample])
        return np.reshape(rows, (len(rows), self.dimension)), np.array(sides)


class RescaledLoss(SmoothLoss):
    """The same loss, with each variable measured in its unit."""

    def __init__(self, loss: SmoothLoss, units: Floats) -> None:
        super().__init__(loss.parts, loss.size, loss.dimension)
        self.units = units

    def at(self, x: Floats) -> Floats:
        return super().at(x * self.units)

    def gradient(self, weights: Floats) -> Floats:
        return super().gradient(weights) * self.units

    def jacobian(self) -> Floats:
        return super().jacobian() * self.units

    def hessian(self, weights: Floats) -> Floats:
        return super().hessian(weights) * np.outer(self.units, self.units)

    def domain(self, most: int = 5) -> tuple[Floats, Floats]:
        rows, sides = super().domain(most)
        return rows * self.units, sides


def _finite(values: Floats) -> Floats:
    finite = np.isfinite(values)
    return values if finite.all() else np.where(finite, values, 0.0)


def _pooled(weights: Floats, array: Floats) -> Floats:
    """The weights, added up if the array is the same for every sample."""
    return weights.sum(keepdims=True) if array.shape[-1] == 1 else weights


def _add_outer(weights: Floats, left: Node, right: Node, total: Floats) -> None:
    """Add the weighted sum over samples of the outer product of two nodes' slopes."""
    first = left.slopes()
    second = first if right is left else right.slopes()
    if first.shape[1] < second.shape[1]:
        block = first * (second @ weights)
    elif second.shape[1] < first.shape[1]:
        block = (first @ weights)[:, None] * second.T
    else:
        block = (first * _pooled(weights, first)) @ second.T
    total[np.ix_(left.columns, right.columns)] += block
