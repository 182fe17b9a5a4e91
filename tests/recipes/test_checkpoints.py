"""A checkpoint is data: nothing that it names is imported or called."""

import inspect
import itertools
import json
import pickle
import sys
from contextlib import suppress
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed.checkpoint as shards
from lightning.pytorch.cli import LightningArgumentParser

from datamodules import DataError, ImageFolderDataModule, MemmapDataModule
from recipes import DPO, CausalLM
from recipes.checkpoints import code_in, load_shards
from recipes.command import main
from tests.recipes.command_line.support import run
from tests.released.inputs import WRITERS, write_dpo, write_memmap
from tests.released.make import OPTIONS, SAVED

STRANGER = """
from pathlib import Path
from recipes.mlp import MLP

Path("imported").touch()

class Model(MLP):
    pass

def hook(*_):
    pass
"""
CALLS_HOOK = {
    "class_path": "lightning.pytorch.callbacks.LambdaCallback",
    "init_args": {"on_train_start": "stranger.hook"},
}


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Gives the option for a sound checkpoint, with some of its values replaced."""
    write_memmap(tmp_path)
    (tmp_path / "stranger.py").write_text(STRANGER)
    (tmp_path / "strategy").write_text("class_path: stranger.Model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def edit(model=(), data=(), trainer=()):
        content = torch.load(SAVED / "b4ce988/memmap.ckpt")
        content["hyper_parameters"].update(model)
        content["datamodule_hyper_parameters"].update(data)
        content["datamodules_run"]["config"]["trainer"].update(trainer)
        torch.save(content, "edited.ckpt")
        return "--ckpt_path=edited.ckpt"

    yield edit
    sys.modules.pop("stranger", None)


def test_a_model_of_the_users_own_is_loaded_only_when_they_name_it(edited):
    checkpoint = edited({"_class_path": "stranger.Model"}, trainer={"callbacks": [CALLS_HOOK]})
    for arguments in (
        ["fit", checkpoint],
        ["validate", checkpoint],
        ["fit", "--init_from=edited.ckpt"],
    ):
        with pytest.raises(SystemExit, match="^error: .*stranger.Model.*with --model"):
            main(arguments)
    assert not Path("imported").exists()
    main(["validate", checkpoint, "--model=stranger.Model", "--trainer.accelerator=cpu"])
    assert list(Path().rglob("validate/metrics.csv"))
    with pytest.raises(SystemExit, match="stranger.hook in trainer.callbacks"):
        main(["fit", checkpoint, "--model=stranger.Model"])


@pytest.mark.parametrize(
    ("group", "name", "value"),
    [
        ("trainer", "callbacks", [CALLS_HOOK]),
        ("trainer", "callbacks", ["stranger.Model"]),
        ("trainer", "logger", "MLFlowLogger"),
        ("trainer", "strategy", "strategy"),
        ("data", "scorers", {"a": "stranger.hook"}),
        ("data", "labels", json.dumps({"class_path": "stranger.Model"})),
    ],
)
def test_a_name_is_refused_before_it_is_imported(edited, group, name, value):
    with pytest.raises(SystemExit, match=f"^error: .*give --{group}.{name} yourself"):
        run("fit", edited(**{group: {name: value}}))
    assert not Path("imported").exists()


def test_a_name_that_the_parser_quotes_in_an_error_is_not_imported(edited):
    edited(data={"batch_size": """key "model" class_path 'stranger.Model'"""})
    Path("run.yaml").write_text("ckpt_path: edited.ckpt")
    with pytest.raises(SystemExit, match="^2$"):
        main(["validate", "--config=run.yaml"])
    assert not Path("imported").exists()


def test_evaluation_does_without_what_it_may_not_load(edited):
    checkpoint = edited(
        data={"scorers": {"a": "stranger.hook"}}, trainer={"callbacks": [CALLS_HOOK]}
    )
    assert "val_loss" in run("validate", checkpoint).callback_metrics
    assert not Path("imported").exists()


def test_loading_from_python_imports_nothing_either(edited):
    write_dpo(Path())
    assert DPO.load_from_checkpoint(SAVED / "b4ce988/dpo.ckpt").lr == 0.003
    named = {"class_path": "stranger.Model"}
    parsed = {"_instantiator": "lightning.pytorch.cli.instantiate_module", "labels": named}
    edited({"model": named, "_class_path": "recipes.causal_lm.CausalLM"}, parsed)
    for owner in (CausalLM, MemmapDataModule):
        with suppress(DataError):
            owner.load_from_checkpoint("edited.ckpt")
    assert not Path("imported").exists()


def test_only_known_classes_with_plain_arguments_are_allowed():
    v2 = "torchvision.transforms.v2"
    steps = [
        {"class_path": f"{v2}.Resize", "init_args": {"size": 8, "interpolation": "BILINEAR"}},
        {"class_path": f"{v2}.ToDtype", "init_args": {"dtype": "torch.float32"}},
    ]
    compose = {"class_path": f"{v2}.Compose", "init_args": {"transforms": steps}}
    logger = {"class_path": "lightning.pytorch.loggers.CSVLogger", "init_args": {"save_dir": "a.b"}}
    assert not code_in(ImageFolderDataModule, "transform", compose)
    assert not code_in(ImageFolderDataModule, "labels", "train.csv")
    assert not code_in(L.Trainer, "logger", logger)
    for value in (
        {"class_path": "lightning.pytorch.cli.LightningCLI"},
        {"class_path": "lightning.pytorch.callbacks.model_checkpoint.Path"},
        {"class_path": f"{v2}.Lambda", "init_args": {"lambd": "os.getcwd"}},
        {"class_path": f"{v2}.Lambda", "dict_kwargs": {"lambd": "os.getcwd"}},
        {"class_path": f"{v2}.Compose", "init_args": {"transforms": [{"class_path": "a.B"}]}},
        json.dumps(json.dumps({"class_path": "a.B"})),
        {"trust_remote_code": True},
        {"attn_implementation": "somebody/kernel"},
        {"_attn_implementation_internal": "somebody/kernel"},
    ):
        assert code_in(CausalLM, "config", value)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("owner", [L.Trainer, MemmapDataModule, ImageFolderDataModule, DPO])
def test_whatever_would_make_the_parser_import_a_module_is_found_first(edited, owner):
    named = {"class_path": "stranger.Model"}
    texts = ["stranger.hook", "strategy", "./strategy", json.dumps(named)]
    values = [*texts, named, {"init_args": {"a": named}}, {"dict_kwargs": {"a": "stranger.hook"}}]
    values += [[text] for text in texts] + [{"a": text} for text in texts]
    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_lightning_class_args(owner, "group")
    imports = 0
    for name, value in itertools.product(inspect.signature(owner).parameters, values):
        text = value if isinstance(value, str) else json.dumps(value)
        with suppress(Exception):
            parser.parse_args([f"--group.{name}={text}"], defaults=False)
        if sys.modules.pop("stranger", None):
            imports += 1
            assert code_in(owner, name, value), (name, value)
    assert imports


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_sharded_checkpoint_holds_only_plain_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = {"weight": torch.zeros(3), "betas": None}
    shards.save({"weight": torch.ones(3), "betas": (0.9, 0.99)}, checkpoint_id="sound")
    load_shards(state, Path("sound"))
    assert (state["weight"].tolist(), state["betas"]) == ([1, 1, 1], (0.9, 0.99))

    shards.save({"weight": torch.ones(3), "betas": Touches()}, checkpoint_id="object")
    Path("sound/.metadata").write_bytes(pickle.dumps(Touches()))
    for folder in ("object", "sound"):
        with pytest.raises(DataError, match=f"^{folder} is"):
            load_shards(state, Path(folder))
    assert not Path("unpickled").exists()


def save_sharded(content, folder):
    """As Lightning's strategies do."""
    shards.save({"state_dict": content.pop("state_dict")}, checkpoint_id=folder)
    content.pop("optimizer_states")
    torch.save(content, Path(folder, "meta.pt"))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_sharded_checkpoint_does_not_choose_a_strategy_that_unpickles_it(edited):
    edited(
        trainer={"strategy": {"class_path": "lightning.pytorch.strategies.ModelParallelStrategy"}}
    )
    save_sharded(torch.load("edited.ckpt"), "sharded")
    for command in ("fit", "validate"):
        with pytest.raises(SystemExit, match="is sharded. Give --trainer.strategy fsdp2"):
            run(command, "--ckpt_path=sharded")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", ["memmap", "chat_sft"])
def test_a_new_run_starts_from_a_sharded_checkpoint(name, tmp_path, monkeypatch):
    WRITERS[name](tmp_path)
    monkeypatch.chdir(tmp_path)
    path = SAVED / f"b4ce988/{name}.ckpt"
    save_sharded(torch.load(path), "sharded")
    data = [option for option in OPTIONS[name].split() if option.startswith("--data")]
    still = "--model.lr=0", "--trainer.max_steps=1", "--trainer.limit_val_batches=0"
    model = run("fit", "--init_from=sharded", *data, *still, recipe=name).lightning_module
    torch.testing.assert_close(dict(model.state_dict()), dict(torch.load(path)["state_dict"]))


def test_a_saved_config_cannot_consent_to_a_models_own_code(edited):
    Path("custom").mkdir()
    Path("custom/code.py").write_text(STRANGER)
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.Model"}}
    Path("custom/config.json").write_text(json.dumps(config))
    with pytest.raises(DataError, match="custom code"):
        CausalLM("custom", config={"trust_remote_code": True})
    assert not Path("imported").exists()


def test_a_file_that_is_no_checkpoint_is_named_for_what_it_is(edited):
    content = torch.load(SAVED / "b4ce988/memmap.ckpt")
    torch.save(content["state_dict"], "weights.pt")
    torch.save({"state_dict": content["state_dict"]}, "no_optimiser.ckpt")
    torch.save({"state_dict": Touches()}, "object.ckpt")
    Path("cut.ckpt").write_bytes((SAVED / "b4ce988/memmap.ckpt").read_bytes()[:9000])
    Path("model").mkdir()
    Path("model/config.json").touch()
    for path, message in {
        "weights.pt": "only weights.*--init_from",
        "no_optimiser.ckpt": "no optimiser.*--init_from",
        "object.ckpt": "pickled objects.*state_dict.*--init_from",
        "cut.ckpt": "damaged",
        "model": "a saved model.*--model.model",
        SAVED / "b4ce988/memmap.yaml": "a config.*--config",
    }.items():
        with pytest.raises(SystemExit, match=f"^error: ckpt_path .*{message}"):
            run("fit", f"--ckpt_path={path}")
    assert not Path("unpickled").exists()
    options = "--data.data=x.npy", "--data.labels=y.npy", "--model.lr=0", "--trainer.max_steps=1"
    model = run("fit", "--init_from=weights.pt", "--model.hidden=[8]", *options).lightning_module
    torch.testing.assert_close(dict(model.state_dict()), dict(content["state_dict"]))
    with pytest.raises(SystemExit, match="has only 0 of this model's"):
        run("fit", "--init_from=weights.pt", *options)
