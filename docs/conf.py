"""Settings of the documentation site: sphinx-build -W docs build/site"""

import dataclasses
import re
from importlib.metadata import version as installed

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml

from pyomo_dro import Policy
from pyomo_dro.display import Result

project = "pyomo-dro"
release = installed("pyomo-dro")

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

default_role = "code"  # docstrings mark code with single backticks
add_module_names = False
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 80
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
autodoc_typehints = "signature"

html_theme = "furo"
html_title = project
html_show_copyright = False
html_math_renderer = "mathml"
html_static_path = ["static"]
html_css_files = ["site.css"]


POLICY_MEMBERS = "decide", "simulate", "save"  # the others serve the solvers
SHORT_TYPES = {  # NumPy's aliases, which Sphinx writes out
    r"[~\w.]*_Buffer \|.*?_NestedSequence\[complex \| bytes \| str\]": "ArrayLike",
    r"ndarray\[tuple\[[^\]]*\], [~\w.]*dtype\[[~\w.]*(\[[^\]]*\])?\]\]": "ndarray",
}


def _as_plain_text(app, what, name, member, options, lines):
    """In a docstring's formulas, | and * are mathematics and not markup."""
    escape = lambda found: found[1] or "\\" + found[0]  # noqa: E731
    lines[:] = [re.sub(r"(`[^`]*`)|[|*]", escape, line) for line in lines]


def _with_fields(app, what, name, member, options, lines):
    if what == "class" and issubclass(member, Result):
        names = (field.name for field in dataclasses.fields(member) if field.name[0] != "_")
        lines[1:1] = ["", "Fields: " + ", ".join(f"`{name}`" for name in names) + "."]


def _short_signature(app, what, name, member, options, signature, returns):
    """Users receive results and policies, and never call their classes."""
    if what == "class" and issubclass(member, Result | Policy):
        return "", None
    for long, short in SHORT_TYPES.items():
        signature, returns = (text and re.sub(long, short, text) for text in (signature, returns))
    return signature, returns


def _is_internal(app, what, name, member, skip, options):
    is_of_policy = getattr(member, "__qualname__", "").startswith("Policy.")
    return True if is_of_policy and name not in POLICY_MEMBERS else None


def _mathml(node, as_block):
    """Browsers typeset MathML by themselves, so the site needs no script and no network."""
    function, space = r"<mi>\w+</mi>\s*<mo>&ApplyFunction;</mo>", '<mspace width="0.17em"></mspace>'
    return re.sub(function, rf"{space}\g<0>{space}", tex2mathml(node.astext(), as_block))  # p log q


def _inline_math(html, node):
    html.body.append(_mathml(node, False))
    raise nodes.SkipNode


def _display_math(html, node):
    html.body.append(f'<div class="math">{_mathml(node, True)}</div>')
    raise nodes.SkipNode


def setup(app):
    app.connect("autodoc-process-docstring", _as_plain_text, priority=100)
    app.connect("autodoc-process-docstring", _with_fields, priority=200)
    app.connect("autodoc-process-signature", _short_signature)
    app.connect("autodoc-skip-member", _is_internal)
    app.add_html_math_renderer("mathml", (_inline_math, None), (_display_math, None))
