"""Sphinx's settings for the manual. `make docs` builds it."""

import sys
from pathlib import Path

import locograd

sys.path.insert(0, str(Path(__file__).parent))

project = "locograd"
release = locograd.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon", "api_pages"]

myst_heading_anchors = 3
default_role = "literal"
autosummary_generate = False
autodoc_typehints = "none"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_google_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]  # which may name several attributes on one line
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = "locograd"
html_show_copyright = False
