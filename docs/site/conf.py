"""Sphinx's settings. The site has the repository's layout, so the same links work in both."""

import shutil
import sys
from pathlib import Path
from typing import Any

from sphinx.application import Sphinx

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

# The pages of docs/ in the sidebar's order. The build fails if a page is missing here.
SECTIONS = {
    "Getting started": ["install", "datamodules", "coming-from", "command-line"],
    "Images": [
        *("image-folders", "image-labels", "image-files"),
        *("segmentation", "detection", "captions", "samples", "cifar10"),
    ],
    "Text": [
        *("chat", "chat-templates", "chat-pictures"),
        *("preferences", "tokens", "language-model-recipe"),
    ],
    "Other data": ["arrays", "tables", "datasets", "your-own-datamodule"],
    "Guides": [
        *("files", "cleaning", "image-quality", "augmentation"),
        *("tuning", "remote-data", "scaling"),
    ],
    "Reference": ["names", "api", "benchmarks", "../CHANGELOG"],
    "Development": ["contributing", "architecture"],
}
API_PAGES = ["datamodules", "augment", "recipes", "kinds"]

project = html_title = "datamodules"
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/api/*.rst"]
exclude_patterns = [".*", "build"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_copybutton"]

html_theme = "furo"
html_show_copyright = False
html_copy_source = False
myst_heading_anchors = 4
smartquotes = False  # It would turn the two hyphens of an option into a dash.

default_role = "code"  # Docstrings mark code with single backticks, as Markdown does.
napoleon_use_ivar = True
autodoc_default_options = {"member-order": "bysource", "exclude-members": "kind_type"}
autodoc_inherit_docstrings = False
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
maximum_signature_line_length = 100
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"


def _table_of_contents(pages: list[str], caption: str = "") -> str:
    options = ":hidden:\n" + (f":caption: {caption}\n" if caption else "")
    return "\n\n```{toctree}\n" + options + "\n" + "\n".join(pages) + "\n```\n"


def _add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    """The pages hold no Sphinx directives, which would show as clutter in the repository."""
    if page == root_doc:
        for caption, names in SECTIONS.items():
            source[0] += _table_of_contents([f"docs/{name}" for name in names], caption)
    elif page == "docs/api":
        source[0] += _table_of_contents([f"api/{name}" for name in API_PAGES])


def _skip_arguments(app: Sphinx, what: str, name: str, member: Any, *_: Any) -> bool | None:
    """Each argument of a DataModule is also an attribute, and is listed once."""
    return True if type(member).__name__ == "Argument" else None


def _write_index(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        shutil.copy(Path(app.outdir, "README.html"), Path(app.outdir, "index.html"))


def setup(app: Sphinx) -> None:
    app.connect("source-read", _add_navigation)
    app.connect("autodoc-skip-member", _skip_arguments)
    app.connect("build-finished", _write_index)
