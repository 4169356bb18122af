"""Sphinx's settings. `tox -e docs` builds the site, and fails on any warning."""

import importlib.metadata

from sphinx.util import logging

project = "treekit"
release = importlib.metadata.version("treekit")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["examples"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "code"  # docstrings put code between single backticks, as Markdown does

autodoc_default_options = {"members": True, "undoc-members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
autodoc_mock_imports = ["acme", "dm_env", "reverb", "tensorflow"]


def require_a_docstring(app, what, name, thing, options, lines):
    # A record's fields are explained in its own docstring.
    if what not in ("attribute", "data") and not any(lines):
        logging.getLogger(__name__).warning("%s is public, but has no docstring", name)


def drop_namedtuple_aliases(app, what, name, thing, options, lines):
    if lines and lines[0].startswith("Alias for field number"):
        lines.clear()


def setup(app):
    app.connect("autodoc-process-docstring", drop_namedtuple_aliases)
    app.connect("autodoc-process-docstring", require_a_docstring)
