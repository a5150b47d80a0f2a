"""Settings of the documentation site: sphinx-build -W docs build/site"""

import dataclasses
import re
from importlib.metadata import version as installed

from docutils import nodes
from docutils.utils.math.latex2mathml import tex2mathml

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
autodoc_member_order = "bysource"
autodoc_typehints = "signature"

html_theme = "furo"
html_title = project
html_show_copyright = False
html_math_renderer = "mathml"
html_static_path = ["static"]
html_css_files = ["site.css"]


def _as_plain_text(app, what, name, member, options, lines):
    """In a docstring's formulas, | and * are mathematics and not markup."""
    escape = lambda found: found[1] or "\\" + found[0]  # noqa: E731
    lines[:] = [re.sub(r"(`[^`]*`)|[|*]", escape, line) for line in lines]


def _without_fields(app, what, name, member, options, signature, returns):
    """Users receive results, and never call their classes."""
    is_result = what == "class" and dataclasses.is_dataclass(member) and issubclass(member, Result)
    return ("", None) if is_result else None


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
    app.connect("autodoc-process-signature", _without_fields)
    app.add_html_math_renderer("mathml", (_inline_math, None), (_display_math, None))
