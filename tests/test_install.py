"""What pyproject.toml declares is what the source needs, and a missing extra names its command."""

import importlib.metadata
import sys
import tomllib
from pathlib import Path

import grimp
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from datamodules import DataError
from datamodules.common.extras import EXTRAS
from datamodules.images.annotations import shapes
from recipes import lora, sample_data
from recipes.checkpoints import code_in
from recipes.command import main

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
OPTIONAL = PROJECT["optional-dependencies"]
PACKAGES = ("augment", "datamodules", "recipes")
# The modules that are not named like their distributions.
DISTRIBUTIONS = {
    "PIL": "pillow",
    "backports": "backports-zstd",
    "compression": "backports-zstd",  # It is in the standard library from Python 3.14 on.
    "yaml": "pyyaml",
}


def by_name(requirements):
    return {canonicalize_name(r.name): r for r in map(Requirement, requirements)}


def test_every_library_that_is_imported_is_declared():
    graph = grimp.build_graph(*PACKAGES, include_external_packages=True, cache_dir=None)
    modules = {module.partition(".")[0] for module in graph.modules}
    libraries = modules - set(PACKAGES) - sys.stdlib_module_names - set(EXTRAS) - {"nltk"}
    needed = {canonicalize_name(DISTRIBUTIONS.get(module, module)) for module in libraries}
    assert "torch" in needed
    assert not needed - set(by_name(PROJECT["dependencies"]))


def test_all_has_every_extra_of_the_product():
    assert Requirement(OPTIONAL["all"][0]).extras == {*EXTRAS.values(), "wordnet"} < set(OPTIONAL)


@pytest.mark.parametrize("name", ["torch", "lightning", "numba", "transformers", "datasets"])
def test_a_library_whose_private_parts_are_used_has_an_upper_bound(name):
    bounds = by_name(PROJECT["dependencies"])[name].specifier
    assert "<" in {bound.operator for bound in bounds}
    assert bounds.contains(importlib.metadata.version(name), prereleases=True)


@pytest.mark.parametrize(
    ("module", "extra", "use"),
    [
        ("pycocotools.mask", "detection", lambda: shapes.to_mask(b"[[0, 0, 4, 0, 4, 4]]", 8, 8)),
        ("peft", "lora", lambda: lora.with_saved_adapter(None, "adapter", None)),
        (
            "albumentations",
            "albumentations",
            lambda: code_in(dict, "transform", {"class_path": "albumentations.Compose"}),
        ),
    ],
)
def test_a_missing_extra_names_its_command(module, extra, use, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DataError, match=rf"pip install 'datamodules\[{extra}\]'"):
        use()


def test_a_config_that_names_a_missing_extra_names_its_command(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "albumentations", None)
    arguments = ["--data=ImageFolderDataModule", f"--data.root={sample_data.photos(tmp_path)}"]
    arguments.append("--data.transform={class_path: albumentations.HorizontalFlip}")
    monkeypatch.setattr(sys, "argv", ["datamodules", "prepare", *arguments])
    with pytest.raises(SystemExit) as ended:
        main()
    assert "pip install 'datamodules[albumentations]'" in f"{ended.value} {capsys.readouterr().err}"
