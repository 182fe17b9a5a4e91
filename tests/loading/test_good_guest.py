"""Importing and using the package leaves other libraries as they were."""

import ast
import csv
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
WATCHED = ("accelerate", "lightning", "torch.utils.data", "torch.distributed", "PIL")


def test_the_source_uses_no_mock():
    packages = (ROOT / name for name in ("augment", "datamodules", "recipes"))
    files = [path for package in packages for path in package.rglob("*.py")]
    uses_mock = re.compile(r"^\s*(from|import) .*\b(unittest|mock)\b", re.MULTILINE).search
    assert files and not [path for path in files if uses_mock(path.read_text(encoding="utf-8"))]


GLOBAL_SETTERS = {"setrlimit", "setrecursionlimit", "field_size_limit"}
FILTER_SETTERS = {"filterwarnings", "simplefilter"}


def global_changes(tree):
    """The lines that assign to an imported name's attribute, or set a limit or a lasting filter."""
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
    imported = {alias.asname or alias.name for node in imports for alias in node.names}
    blocks = [node for node in ast.walk(tree) if isinstance(node, ast.With)]
    scoped = {
        inner
        for block in blocks
        if any("catch_warnings" in ast.unparse(item) for item in block.items)
        for inner in ast.walk(block)
    }
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_assigned = isinstance(node.ctx, ast.Store) and not isinstance(node.value, ast.Call)
            if (
                (is_assigned and ast.unparse(node).partition(".")[0] in imported)
                or node.attr in GLOBAL_SETTERS
                or (node.attr in FILTER_SETTERS and node not in scoped)
            ):
                yield node.lineno


def test_the_source_sets_no_attribute_limit_or_filter_of_another_library():
    found = [
        f"{path.relative_to(ROOT)}:{line}"
        for package in ("augment", "datamodules", "recipes")
        for path in (ROOT / package).rglob("*.py")
        for line in global_changes(ast.parse(path.read_bytes()))
    ]
    assert not found, found


def test_importing_and_training_change_no_other_library(tmp_path):
    pytest.importorskip("accelerate")
    command = [sys.executable, "-m", __name__, tmp_path]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


def library_state():
    """The functions, methods, tables and limits of the watched libraries, by name."""
    from PIL import Image, ImageFile
    from torch.utils.data._utils.collate import default_collate_fn_map

    state = {
        "pixel limit": Image.MAX_IMAGE_PIXELS,
        "truncated images": ImageFile.LOAD_TRUNCATED_IMAGES,
        "field limit": csv.field_size_limit(),
        "recursion limit": sys.getrecursionlimit(),
        "collate functions": dict(default_collate_fn_map),
    }
    for path, module in list(sys.modules.items()):
        for name, value in list(vars(module).items()) if path.startswith(WATCHED) else ():
            members = vars(value).items() if isinstance(value, type) else [("", value)]
            state |= {(path, name, key): f for key, f in members if inspect.isfunction(f)}
    return state


def train_and_compare(folder):
    import accelerate  # noqa: F401
    import lightning as L
    import torch
    from PIL import Image, ImageFile

    Image.init()
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    before = library_state()

    def assert_unchanged():
        now = library_state()
        assert not (changed := [name for name in before if now.get(name) != before[name]]), changed

    import datamodules

    for module in pkgutil.iter_modules(datamodules.__path__):
        if not module.ispkg and not module.name.startswith("_"):
            importlib.import_module(f"datamodules.{module.name}")
    from tests.training import Toy, quiet_trainer

    def collate(samples):
        assert_unchanged()
        return torch.stack(samples)

    class Checks(L.Callback):
        def on_validation_batch_end(self, trainer, model, *_):
            assert_unchanged()
            for owner in (trainer, trainer.strategy, trainer.fit_loop.epoch_loop, model):
                methods = [name for name in vars(owner) if hasattr(type(owner), name)]
                assert not [name for name in methods if callable(vars(owner)[name])], owner

    def fit(checkpoint=None, **options):
        samples = list(torch.rand(8, 3))
        data = datamodules.DatasetDataModule(
            samples, collate_fn=collate, batch_size=4, num_workers=1, **options
        )
        callbacks = [Checks(), datamodules.DataWaitMonitor()]
        trainer = quiet_trainer(max_epochs=2 if checkpoint else 1, callbacks=callbacks)
        trainer.fit(Toy(lambda batch: batch, one_cycle=False), data, ckpt_path=checkpoint)
        return trainer

    fit(val_split=0.5).save_checkpoint(folder / "a.ckpt")
    filters = list(warnings.filters)  # By now the libraries have added their own.
    fit(folder / "a.ckpt", val_split=0.5)
    fit(val_split=0)
    assert_unchanged()
    assert warnings.filters == filters


if __name__ == "__main__":
    train_and_compare(Path(sys.argv[1]))
