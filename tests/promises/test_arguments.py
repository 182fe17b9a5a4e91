"""What the user typed is obeyed or refused, never ignored. Every argument is tried."""

import inspect
import pydoc

import numpy as np
import pytest
from torchvision.transforms import v2

import augment
import datamodules
from datamodules import DataError
from tests.promises.case import all_cases
from tests.text.support import usual_tokenizer
from tests.training import Toy, as_bytes, quiet_trainer, ready

PUBLIC = [getattr(datamodules, n) for n in datamodules.__all__ if n.endswith("DataModule")]
PUBLIC.remove(datamodules.BaseDataModule)
PLACES = ("data", "data_dir", "root", "train", "val", "test", "predict")


def first_two(samples):
    return samples[0][0], samples[1][0]


# For each argument, a value that no case has. Refusing it is fine too.
OTHER_VALUES = {
    **{"batch_size": 5, "seed": 3, "val_split": 0.3, "split_seed": 4, "subset": 11},
    **{"fold": 1, "num_folds": 3, "shuffle": False, "drop_last": True, "accumulate": 2},
    **{"num_workers": 0, "prefetch_factor": 1, "pin_memory": False, "device": "cpu"},
    **{"persistent_workers": False, "worker_type": "thread", "cache_dir": None},
    **{"local_cache_size": "1GB", "require_source": False},
    **{"split_column": "x", "column_names": ["x", "y"]},
    "storage_options": {"anon": True},
    **{"drop": ["nothing"], "exclude": [1], "ignore": ["nothing"], "scorers": {"any": bool}},
    **{"balance": "undersample", "mixup": 0.3, "cutmix": 0.7, "mix_off_epochs": 1},
    **{"augment": [augment.Flip()], "classes": ["e", "d", "c", "b", "a"], "num_classes": 9},
    **{"crop": False, "flip": False, "channels_last": True, "label_model": False},
    **{"transform": v2.Resize((16, 16)), "eval_transform": v2.Resize((12, 12))},
    **{"thresholds": {"nothing": 1}, "download": False, "alternate_flip": True},
    **{"crop_padding": 1, "padding_mode": "reflect", "image_size": 12, "channels": 1},
    **{"resize": "stretch", "value_range": (0, 100), "crop_scale": (0.5, 0.6), "max_size": 8},
    **{"crop_pct": 0.8, "interpolation": "bicubic", "repeats": 2, "views": 2},
    **{"storage": "jpeg", "jpeg_quality": 30, "clean": False, "group_by": "(.)"},
    **{"label_pattern": r"(\d)\.", "extras": ["index"], "fold_column": "x", "predict_split": "val"},
    **{"image_column": "x", "label_column": "x", "label_separator": ";"},
    **{"labels": np.arange(50) % 2, "val_labels": [0], "test_labels": [0]},
    **{"shape": (-1, 4), "dtype": "uint32", "label_dtype": "int8", "task": "regression"},
    **{"hold_out": "tail", "fill": 7.0, "feature_axis": 1, "channels_first": True},
    **{"out_dtype": "float64", "label_out_dtype": "int32", "block_shuffle": 4},
    **{"categorical": "codes", "min_frequency": 20, "column_types": {"size": "category"}},
    **{"decimal": ",", "window": 2, "horizon": 2, "stride": 2},
    **{"collate_fn": first_two, "sampler": list(range(20)), "shard_streams": False},
    **{"tokenizer": usual_tokenizer(), "max_length": 24, "packing": True, "train_on": "all"},
    **{"chat_template": "nothing", "chat_template_kwargs": {"a": 1}, "weights": [1.0]},
    **{"columns": {"prompt": "x"}, "roles": {"user": "system"}, "overlong": "drop"},
    **{"max_lost": 0.9, "variants": 2, "loss_model": None, "convert": dict},
    "add_tokens": False,
    **{"annotations": "voc", "target_format": "torchvision", "scale_jitter": (0.2, 0.3)},
    **{"mosaic": 1.0, "instance_masks": True, "keypoints": True, "box_format": "xywh"},
    **{"seq_len": 5, "isolate_documents": False, "vocab_size": 10, "eos_token_id": 5},
    **{"captions": "nothing.csv", "processor": None, "buckets": 3, "caption_column": "x"},
    **{"full_depth": True, "split_lines": False, "crop_pct": 0.8, "interpolation": "bicubic"},
    **{"masks": "images", "ignore_index": 255, "run_order": "rows"},
    **{"text_column": "x", "separator": "\n"},
}


def one_case_for_each_class():
    return [kind for kind in all_cases() if kind.__base__.__name__ == "Case"]


@pytest.fixture(scope="module", params=one_case_for_each_class(), ids=lambda kind: kind.__name__)
def cases(request, tmp_path_factory):
    """A case, and the same with other content."""
    both = [request.param(tmp_path_factory.mktemp("data")) for _ in range(2)]
    for variant, case in enumerate(both):
        case.write(variant)
    return both


def changes(case, other):
    given = other.make().given_arguments
    main_place = next(given[name] for name in PLACES if name in given)
    for name in given:
        if name == "normalize":
            yield name, "imagenet" if "crop" in given else "minmax"
        else:
            yield name, main_place if name in PLACES else (OTHER_VALUES | case.other_values)[name]


def outcome(make):
    """The batches of every split, or None if the DataModule refuses."""
    try:
        data = ready(make())
        loaders = [getattr(data, f"{split}_dataloader")() for split in data.parts]
        return [[as_bytes(batch) for batch in loader] for loader in loaders]
    except (DataError, augment.AugmentError):
        return None


def constructed(case, name, value):
    data = case.make(num_workers=0)
    return type(data)(**{**data.given_arguments, name: value})


def test_an_argument_assigned_after_setup_acts_as_if_it_had_been_given(cases):
    case = cases[0]
    for name, value in changes(*cases):

        def assigned(name=name, value=value):
            data = ready(case.make(num_workers=0))
            setattr(data, name, value)
            return data

        assert outcome(assigned) == outcome(lambda: constructed(case, name, value)), name  # noqa: B023


def test_an_argument_beside_a_checkpoint_has_its_effect_or_is_refused(cases):
    case = cases[0]
    state = ready(case.make(num_workers=0)).state_dict()
    usual = outcome(lambda: case.make(num_workers=0))
    for name, value in changes(*cases):

        def restored(name=name, value=value):
            data = constructed(case, name, value)
            data.load_state_dict(state)
            return data

        if outcome(lambda: constructed(case, name, value)) != usual:  # noqa: B023
            # An argument that would only move the split gives way to the checkpoint's record.
            keeps_split = "The validation split is the checkpoint's"
            assert outcome(restored) != usual or keeps_split in restored().summary(), name


def test_a_wrong_value_changes_nothing(case):
    data = case.make(batch_size=4)
    with pytest.raises(DataError, match="batch_size"):
        data.batch_size = 0
    assert data.batch_size == data.hparams["batch_size"] == 4


def test_a_fold_can_be_assigned_after_setup(case):
    data = ready(case.make(fold=0, num_folds=3))
    data.fold = 1
    expected = case.make(fold=1, num_folds=3)
    count = len(expected.parts["val"].rows)
    assert data.items(range(count), "val") == expected.items(range(count), "val")
    assert data.hparams["fold"] == 1


def test_an_argument_that_the_trainer_would_not_see_cannot_be_assigned(case):
    class Meddles(Toy):
        def on_train_epoch_start(self):
            self.trainer.datamodule.subset = 10

    with pytest.raises(DataError, match="reload_dataloaders_every_n_epochs"):
        quiet_trainer(max_steps=1).fit(Meddles(case.features), case.make())


def test_items_of_a_split_come_in_the_order_of_its_loader(case):
    data = ready(case.make(val_split=0.2, **case.plain))
    in_loader = [i for batch in data.val_dataloader() for i in case.ids(batch)]
    names = data.items(range(len(data.parts["val"].rows)), "val")
    held_out = data.parts["val"]
    ascending = list(held_out.names_of(held_out.rows.array()))
    assert names == ascending if case.keeps_order else sorted(names) == ascending
    assert len(names) == len(in_loader)


def test_printing_shows_the_arguments_that_were_changed(case):
    data = case.make(split_seed=7)
    assert str(data).startswith(f"{type(data).__name__}(") and "split_seed=7" in str(data)
    assert "drop_last" not in str(data)


@pytest.mark.parametrize("kind", PUBLIC, ids=lambda kind: kind.__name__)
def test_the_signature_and_the_help_show_every_argument(kind):
    parameters = inspect.signature(kind).parameters
    assert {"batch_size", "val_split", "num_workers", "exclude"} <= parameters.keys()
    assert all(p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in parameters.values())
    text = pydoc.render_doc(kind, renderer=pydoc.plaintext)
    assert [name for name in parameters if f" {name}: " not in kind.__doc__] == []
    assert "split_seed: Decides the split" in text


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_trainer_from_pytorch_lightning_is_told_the_import_to_use(by_keyword):
    old = pytest.importorskip("pytorch_lightning")

    class Model(old.LightningModule):
        def training_step(self, batch):
            pass

        def configure_optimizers(self):
            pass

    data = datamodules.MemmapDataModule(np.random.default_rng(0).random((20, 2)))
    trainer = old.Trainer(max_steps=1, logger=False, enable_checkpointing=False, accelerator="cpu")
    with pytest.raises(DataError, match="import lightning.pytorch as pl"):
        trainer.fit(Model(), datamodule=data) if by_keyword else trainer.fit(Model(), data)


def test_a_subclass_keeps_its_own_hyperparameters_and_attributes():
    class Mine(datamodules.DatasetDataModule):
        def __init__(self, size: int = 9, **options):
            super().__init__(list(range(size)), **options)
            self.save_hyperparameters()
            self.metadata = self.settings = self.mean = "mine"

    assert dict(Mine(batch_size=3).hparams) == {"size": 9, "batch_size": 3}
