"""Divergences and perturbation sets by name, with flags derived from their constructors."""

from __future__ import annotations

import ast
import difflib
import inspect
import math
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

import pyomo_dro as dro
from pyomo_dro.errors import OptionError
from pyomo_dro.sets.divergences import Divergence
from pyomo_dro.sets.perturbations import Perturbation

BASES: dict[str, type] = {"divergence": Divergence, "perturbation": Perturbation}
NONE = "none"

_PREFIX = "set_"  # of a derived flag's attribute
_CONSTANTS = {"inf": math.inf, "none": None, "true": True, "false": False}


def families(base: type) -> dict[str, type]:
    """Every subclass that can be built, a model file's own included, by its name as typed."""
    return {_typed_name(family): family for family in _descendants(base) if _is_usable(family)}


def _descendants(base: type) -> Iterator[type]:
    family: type
    for family in base.__subclasses__():
        yield family
        yield from _descendants(family)


def _is_usable(family: type) -> bool:
    """Not an internal class, nor one that only others derive from, which takes no size."""
    internal = family.__module__.startswith("pyomo_dro.") and family.__name__ not in dro.__all__
    takes_size = any(p.kind is p.POSITIONAL_OR_KEYWORD for p in _parameters(family).values())
    return not internal and (takes_size or not family.__subclasses__())


def _typed_name(family: type) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "-", family.__name__).lower()


def _parameters(family: type) -> dict[str, inspect.Parameter]:
    listed = inspect.signature(family).parameters.items()
    return {name: p for name, p in listed if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def add_set_flags(parser: ArgumentParser, taken: set[str]) -> None:
    """`taken` are the command's own flags. A parameter of such a name needs the call form."""
    group = parser.add_argument_group(
        "what to guard against",
        "Name a set and give its size by flags, as in --divergence kl --radius 0.1; or write it "
        "as a call, as in --perturbation 'shrunk(box(2), alpha=0.5)'.",
    )
    users: dict[str, list[str]] = {}
    for kind, base in BASES.items():
        group.add_argument(f"--{kind}", metavar="SET", help=", ".join([*families(base), NONE]))
        for name, family in families(base).items():
            for parameter in _parameters(family):
                users.setdefault(parameter, []).append(name)
    for parameter, names in users.items():
        if _flag(parameter) not in taken and parameter not in BASES:
            group.add_argument(
                _flag(parameter),
                dest=_PREFIX + parameter,
                metavar="VALUE",
                help=f"for {', '.join(names)}",
            )


def _flag(parameter: str) -> str:
    return "--" + parameter.replace("_", "-")


def sets_from(options: Namespace, default: str, size: float | None = None) -> tuple[Any, Any]:
    """The divergence and the perturbation that the flags name; `default` if they name neither.

    `size` stands in for a size that the command is about to vary.
    """
    texts = {kind: getattr(options, kind, None) for kind in BASES}
    flags = {
        name.removeprefix(_PREFIX): value_of(text)
        for name, text in vars(options).items()
        if name.startswith(_PREFIX) and text is not None
    }
    if not any(texts.values()):
        texts["divergence"] = "kl" if flags else default
    calls = {
        kind: _call(_parsed(text), BASES[kind], f"--{kind} {text}")
        for kind, text in texts.items()
        if text and text.lower() != NONE
    }
    for parameter, value in flags.items():
        takers = [call for call in calls.values() if call.lacks(parameter)]
        if len(takers) > 1:
            raise OptionError(
                f"Both sets take {_flag(parameter)}. Write one as a call, as in "
                f"--perturbation '{_typed_name(takers[1].family)}({parameter}={value})'."
            )
        if not takers:
            raise OptionError(_unused(parameter, list(calls.values())))
        takers[0].keywords[parameter] = value
    # The level of the intervals also sizes a ball that has no other size.
    ball, level = calls.get("divergence"), getattr(options, "confidence", None)
    if ball and level is not None and all(map(ball.lacks, ("radius", "rho", "confidence"))):
        ball.keywords["confidence"] = level
    varied = getattr(options, "vary", None) or next(reversed(calls), None)
    built = {kind: call.build(size if kind == varied else None) for kind, call in calls.items()}
    return built.get("divergence"), built.get("perturbation")


class _Call:
    def __init__(self, family: type, values: list[Any], keywords: dict[str, Any]) -> None:
        self.family, self.parameters = family, _parameters(family)
        try:
            self.keywords = inspect.signature(family).bind_partial(*values, **keywords).arguments
        except TypeError as error:
            raise OptionError(f"{self.usage}: {error}.") from None

    @property
    def usage(self) -> str:
        return f"{_typed_name(self.family)} takes {', '.join(map(_flag, self.parameters))}"

    def lacks(self, parameter: str) -> bool:
        return parameter in self.parameters and parameter not in self.keywords

    def build(self, size: float | None = None) -> Any:
        required = [name for name, p in self.parameters.items() if p.default is p.empty]
        size_name = getattr(self.family, "size_name", None)
        if not getattr(self.family, "smooth", True) and self.parameters:  # it has no default size
            size_name = next(iter(self.parameters))
            required = list(dict.fromkeys([size_name, *required]))
        if size is not None and required and required[0] == size_name:
            self.keywords.setdefault(size_name, size)
        if missing := [_flag(name) for name in required if name not in self.keywords]:
            raise OptionError(f"{_typed_name(self.family)} needs {' and '.join(missing)}.")
        return self.family(**self.keywords)


def _unused(parameter: str, calls: list[_Call]) -> str:
    if any(parameter in call.parameters for call in calls):
        return f"{_flag(parameter)} is given twice: as a flag, and in the call. Keep one."
    takers = [
        f"--{kind} {name}"
        for kind, base in BASES.items()
        for name, family in families(base).items()
        if parameter in _parameters(family)
    ]
    usages = "".join(f"; {call.usage}" for call in calls)
    return f"{_flag(parameter)} goes with a set such as {' or '.join(takers[:3])}{usages}."


def _family(name: str, base: type | None, context: str) -> type:
    known = {n: f for b in ([base] if base else BASES.values()) for n, f in families(b).items()}
    bare = re.sub("[-_]", "", name.lower())
    for spelling, family in known.items():
        if bare == spelling.replace("-", ""):
            return family
    for kind, other in BASES.items():
        if any(bare == spelling.replace("-", "") for spelling in families(other)):
            raise OptionError(f"{context}: that is a {kind}. Use --{kind} {name}.")
    close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.4)
    hint = f"Did you mean {close[0]}? " if close else ""
    raise OptionError(f"{context}: no such set. {hint}Choose from {', '.join(known)}.")


def _parsed(text: str) -> ast.expr:
    names_joined = re.sub(r"(?<=[A-Za-z])-(?=[A-Za-z][\w-]*(\(|$))", "_", text.strip())
    try:
        return ast.parse(names_joined, mode="eval").body
    except (SyntaxError, ValueError):
        raise OptionError(f"Cannot read {text!r} as a set, such as kl or 'box(eps=2)'.") from None


def _call(node: ast.expr, base: type | None, context: str) -> _Call:
    if not isinstance(node, ast.Call):
        return _Call(_family(ast.unparse(node), base, context), [], {})
    family = _family(ast.unparse(node.func).removeprefix("dro."), base, context)
    keywords = {str(keyword.arg): _value(keyword.value) for keyword in node.keywords}
    return _Call(family, [_value(argument) for argument in node.args], keywords)


def value_of(text: str) -> Any:
    """A Python literal, which is read and never run. Quotes around names are optional."""
    try:
        node = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        return text
    structured = isinstance(node, ast.Call | ast.Dict | ast.List | ast.Tuple | ast.Constant)
    value = _value(node)
    return text if isinstance(value, str) and not structured else value


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Call):
        return _call(node, None, ast.unparse(node)).build()
    if isinstance(node, ast.List | ast.Tuple):
        items = [_value(item) for item in node.elts]
        return items if isinstance(node, ast.List) else tuple(items)
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {_key(key): _value(value) for key, value in pairs if key is not None}
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        text = ast.unparse(node)
        return -math.inf if text == "-inf" else _CONSTANTS.get(text.lower(), text)


def _key(node: ast.expr) -> Any:
    return node.value if isinstance(node, ast.Constant) else ast.unparse(node)
