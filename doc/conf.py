"""Settings for the manual. It documents the installed fork: run scripts/docs."""

import os
import sys
from pathlib import Path

import pytensor


sys.path.append(str(Path(__file__).parent / "_ext"))

# The snippets print the same on every machine, and one shards a table over four devices.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")

project = "PyTensor with dynamic slices"
version = release = pytensor.__version__

extensions = [
    "sphinx.ext.autodoc",
    "sphinx.ext.doctest",
    "sphinx.ext.napoleon",
    "op_table",
]
exclude_patterns = ["_build"]
default_role = "literal"
autodoc_typehints = "none"
napoleon_use_ivar = True

doctest_global_setup = """
__name__ = "__main__"  # As in a script or a notebook.
import numpy as np
import pytensor
import pytensor.tensor as pt
"""

html_title = project
html_static_path = ["_static"]
html_show_copyright = False
html_show_sourcelink = False
html_sidebars = {"**": ["about.html", "searchfield.html", "navigation.html"]}
html_theme_options = {
    "description": f"Version {release}",
    "font_family": "system-ui, sans-serif",
    "font_size": "16px",
    "code_font_size": "0.85em",
    "page_width": "1140px",
    "sidebar_width": "240px",
}
