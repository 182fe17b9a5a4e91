"""Unlabelled samples are no class, and copies do not leak across a split."""

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from datamodules import DataError, DatasetDataModule


def column(loader, key):
    return [value for batch in loader for value in batch[key].tolist()]


def library_rows(labels, name="label"):
    datasets = pytest.importorskip("datasets")
    kinds = {"id": datasets.Value("int64"), name: datasets.ClassLabel(names=["no", "yes"])}
    content = {"id": range(len(labels)), name: labels}
    return datasets.Dataset.from_dict(content, features=datasets.Features(kinds))


@pytest.mark.parametrize("balance", ["none", "oversample"])
@pytest.mark.parametrize("name", ["label", "labels"])
def test_a_class_label_of_minus_one_is_no_class(balance, name):
    rows = library_rows([0, 0, 0, 1, -1] * 8, name)
    data = DatasetDataModule(Subset(rows, range(30)), balance=balance, num_workers=0)
    trained = column(data.train_dataloader(), name)
    assert set(trained) == {0, 1} and -1 not in column(data.val_dataloader(), name)
    assert data.num_classes == 2 and len(data.report.dropped) == 6
    assert column(data.predict_dataloader(), 1) == list(range(30))
    assert balance == "none" or abs(trained.count(0) - trained.count(1)) <= 1


def test_evaluation_loses_its_unlabelled_samples_unless_it_has_no_others():
    train, val, test = map(library_rows, ([0, 1], [0, -1, None, 1], [-1, -1]))
    data = DatasetDataModule(train, val, test, num_workers=0)
    assert column(data.val_dataloader(), "id") == [0, 3] and data.classes == ["no", "yes"]
    assert column(data.test_dataloader(), "id") == [0, 1]
    assert "No test sample has a label" in data.summary()


@pytest.mark.parametrize(("num_classes", "classes"), [(None, [-1, 0, 1]), (2, [0, 1])])
def test_minus_one_is_a_class_unless_the_classes_are_complete_without_it(num_classes, classes):
    data = DatasetDataModule(range(9), labels=[-1, 0, 1] * 3, num_classes=num_classes, val_split=0)
    assert data.classes == classes and data.report.counts["train"] == 3 * len(classes)


def test_a_checkpoint_is_refused_for_data_that_numbers_its_classes_otherwise():
    def data(*classes):
        samples = TensorDataset(torch.arange(20.0), torch.arange(20) % len(classes))
        samples.classes = classes
        return DatasetDataModule(samples, samples)

    def validate(datamodule):
        datamodule.load_state_dict(data("ant", "bee", "cat").state_dict())
        return column(datamodule.val_dataloader(), 1)

    assert validate(data("ant", "bee")) == [0, 1] * 10
    for classes in (("bee", "ant", "cat"), ("ant", "cat")):
        with pytest.raises(DataError, match="in that order.*--init_from"):
            validate(data(*classes))


def test_given_labels_must_have_the_checkpoints_classes():
    def restored(**options):
        data = DatasetDataModule(range(12), labels=[0, 1] * 6, val_split=0, **options)
        trained = DatasetDataModule(range(12), labels=[0, 1, 2] * 4, val_split=0)
        data.load_state_dict(trained.state_dict())
        return data.class_counts.tolist()

    with pytest.raises(DataError, match="the checkpoint's are"):
        restored()
    assert restored(num_classes=3) == [6, 6, 0]


X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
ONCE = TensorDataset(X, torch.arange(40) % 2)
LISTED = [(row, 0) for row in X]


@pytest.mark.parametrize(
    "train",
    [
        TensorDataset(X.repeat(3, 1), torch.arange(120) % 2),
        Subset(TensorDataset(X.repeat(3, 1), torch.arange(120) % 2), range(100)),
        ConcatDataset([LISTED, LISTED]),
        ConcatDataset([TensorDataset(X), TensorDataset(X.flip(0))]),
        Subset(LISTED, [*range(40)] * 2),
        TensorDataset(X.flatten().unfold(0, 8, 1)),
    ],
    ids=["tensors", "subset of tensors", "joined twice", "joined copies", "drawn twice", "windows"],
)
def test_no_validation_value_is_also_trained_on(train):
    data = DatasetDataModule(train, num_workers=0)
    trained, validated = (
        {value for row in column(loader, 0) for value in row}
        for loader in (data.train_dataloader(), data.val_dataloader())
    )
    assert trained and validated and not trained & validated


def test_samples_that_train_and_val_both_take_are_flagged():
    data = DatasetDataModule(Subset(ONCE, range(30)), Subset(ONCE, range(28, 40)))
    assert [issue.item for issue in data.report.flagged] == ["train/28", "train/29"]
    assert not DatasetDataModule(Subset(ONCE, range(28)), Subset(ONCE, [30])).report.flagged


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("column_of", ["text", "tokens", "images"])
def test_equal_rows_of_a_library_data_set_stay_on_one_side(column_of, on_disk, tmp_path):
    datasets = pytest.importorskip("datasets")
    cell = {
        "text": lambda n: f"text {n % 40}",
        "tokens": lambda n: [1] * (n % 40),
        "images": lambda n: {"bytes": bytes([n % 40]), "path": f"{n}.png"},
    }[column_of]
    content = {"id": range(120), "x": [cell(n) for n in range(120)], "label": [0, 1] * 60}
    rows = datasets.Dataset.from_dict(content)
    if column_of == "images":
        rows = rows.cast_column("x", datasets.Image(decode=False))
    if on_disk:
        rows.save_to_disk(tmp_path)
        rows = datasets.load_from_disk(tmp_path)
    data = DatasetDataModule(rows.shuffle(0).with_format("numpy", ["id"]), num_workers=0)
    trained, validated = (
        {n % 40 for n in column(loader, "id")}
        for loader in (data.train_dataloader(), data.val_dataloader())
    )
    assert len(trained) + len(validated) == 40 and validated
    assert "80 samples are copies" in data.summary()
