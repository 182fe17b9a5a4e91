"""Tables and time series beside pandas, scikit-learn and pytorch-forecasting.

python -m benchmarks.tables                       # A 200 MB CSV, windows, and accuracy.
python -m benchmarks.tables csv --megabytes 1000
"""

import argparse
import importlib.util
import logging
import shutil
import tempfile
import threading
import time
import warnings
from functools import partial
from itertools import islice
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import torch
from pyarrow import csv
from sklearn import datasets
from sklearn.compose import ColumnTransformer
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from threadpoolctl import threadpool_limits
from torch.utils.data import DataLoader, Dataset

from benchmarks.harness import (
    in_a_child,
    only,
    print_setting,
    print_table,
    record,
    sample_rates,
    seconds_of,
    take_turns,
)
from datamodules import MemmapDataModule
from recipes.mlp import MLP

NUMBERS = [f"value_{n}" for n in range(16)]
TEXTS = {f"kind_{size}": [f"sort {n}" for n in range(size)] for size in (3, 8, 12, 30)}
BATCH_SIZE, WINDOW, HORIZON, FEATURES = 256, 96, 24, 8


def write_csv(path, megabytes):
    rng, rows = np.random.default_rng(0), 50_000
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            columns = {name: rng.normal(50, 20, rows).round(4) for name in NUMBERS}
            for name, values in (*TEXTS.items(), ("label", ["no", "yes"])):
                columns[name] = pa.array(values).take(rng.integers(len(values), size=rows))
            options = csv.WriteOptions(include_header=not file.tell(), quoting_style="none")
            csv.write_csv(pa.table(columns), file, options)


def set_up(path):
    data = MemmapDataModule(path, "label", normalize="standard", cache_dir=path.parent / "cache")
    data.setup("fit")
    return data


def ours(path):
    return next(iter(set_up(path).train_dataloader()))


def with_pandas(path, engine):
    types = dict.fromkeys(NUMBERS, "float32") | dict.fromkeys([*TEXTS, "label"], "category")
    frame = pd.read_csv(path, engine=engine, dtype=types)
    train = frame[:-10_000]  # A slice is the cheapest split.
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False, dtype=np.float32)
    steps = [("numbers", StandardScaler(), NUMBERS), ("texts", encoder, list(TEXTS))]
    x, y = ColumnTransformer(steps).fit_transform(train), train.label.cat.codes.to_numpy()
    rows = np.random.default_rng(0).permutation(len(x))[:BATCH_SIZE]
    return torch.from_numpy(x[rows]), torch.from_numpy(y[rows])


def private_memory(process):
    """Without the pages of mapped files, which the system takes back when it needs them."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def seconds_and_megabytes(work, *arguments):
    """The time of `work` in a forked process, and its peak memory above what the imports take."""

    def measure():
        process = psutil.Process()
        sizes = [private_memory(process)]

        def watch():
            while True:
                sizes.append(private_memory(process))
                time.sleep(0.01)

        threading.Thread(target=watch, daemon=True).start()
        return seconds_of(work, *arguments), (max(sizes) - sizes[0]) / 1e6

    return in_a_child(measure)


def first_batch(folder, options):
    path = folder / "table.csv"
    write_csv(path, 1)
    seconds_and_megabytes(ours, path)  # It compiles the kernels, if that has not been done yet.
    write_csv(path, options.megabytes)

    def cold():
        shutil.rmtree(folder / "cache")
        return seconds_and_megabytes(ours, path)

    contenders = {"cold": cold, "warm": partial(seconds_and_megabytes, ours, path)}
    for engine in ("c", "pyarrow"):
        peer = partial(seconds_and_megabytes, with_pandas, path, engine)
        contenders[f"pandas and scikit-learn, {engine} engine"] = peer
    seconds, megabytes = {}, {}
    for name, runs in take_turns(contenders, options.rounds).items():
        seconds[name], megabytes[name] = zip(*runs, strict=True)
    peers, table = list(contenders)[2:], f"{options.megabytes:,} MB of CSV"
    record(f"{table} to the first batch", "s", seconds["cold"], only(seconds, peers))
    record(f"{table}, peak memory", "MB", megabytes["cold"], only(megabytes, peers))
    record(f"{table}, warm start", "s", seconds["warm"])


class RowByRow(Dataset):
    """Slices a series that was normalised beforehand."""

    def __init__(self, values):
        self.values = torch.from_numpy((values - values.mean(0)) / values.std(0))

    def __len__(self):
        return len(self.values) - WINDOW - HORIZON + 1

    def __getitem__(self, start):
        end = start + WINDOW
        return self.values[start:end], self.values[end : end + HORIZON, 0]


def forecasting_loader(frame):
    from pytorch_forecasting import TimeSeriesDataSet

    names = list(frame.columns)
    frame = frame.assign(step=np.arange(len(frame)), series=0)
    sizes = {"max_encoder_length": WINDOW, "max_prediction_length": HORIZON}
    data = TimeSeriesDataSet(
        frame, "step", names[0], ["series"], time_varying_unknown_reals=names, **sizes
    )
    return lambda workers: data.to_dataloader(
        batch_size=BATCH_SIZE, num_workers=workers, persistent_workers=workers > 0
    )


def windows(folder, options):
    values = np.random.default_rng(0).normal(size=(200_000, FEATURES)).astype(np.float32)
    frame = pd.DataFrame(values, columns=NUMBERS[:FEATURES])
    frame.to_parquet(folder / "series.parquet")
    np.save(folder / "series.npy", values)
    np.save(folder / "targets.npy", values[:, 0])
    shared = {"window": WINDOW, "horizon": HORIZON, "normalize": "standard", "cache_dir": folder}

    def part_of(loader, batches=None):
        return lambda: BATCH_SIZE * sum(1 for _ in islice(loader, batches))

    def ten_epochs_of(loader):
        """One epoch would end while the peers' workers are still reading ahead on both cores."""
        return lambda: sum(len(x) for _ in range(10) for x, _ in loader)

    sources = {"parquet": NUMBERS[0], "npy": folder / "targets.npy"}
    peers = {}
    own = {
        f"Windows of {WINDOW} x {FEATURES} from {form}": ten_epochs_of(
            MemmapDataModule(folder / f"series.{form}", labels, **shared).train_dataloader()
        )
        for form, labels in sources.items()
    }
    has_peer = importlib.util.find_spec("pytorch_forecasting") is not None
    peer = forecasting_loader(frame) if has_peer else None
    for workers in (0, 2):
        loader = DataLoader(
            RowByRow(values), BATCH_SIZE, True, num_workers=workers, persistent_workers=workers > 0
        )
        peers[f"Per-row Dataset, {workers} workers"] = part_of(loader, 200)
        if peer:
            peers[f"pytorch-forecasting, {workers} workers"] = part_of(peer(workers), 12)
    rates = sample_rates(own | peers, options.rounds)
    for work in own:
        record(work, "windows/s", rates[work], only(rates, peers))
    if not has_peer:
        print("pytorch-forecasting is not installed, so it was left out.\n")


def accuracy(folder, options):
    """Five folds of two tables that scikit-learn ships. Both models get the same rows."""
    rows = []
    torch.set_num_threads(1)  # The models are too small to gain from more.
    threadpool_limits(1)
    for load in (datasets.load_breast_cancer, datasets.load_digits):
        frame, scores = load(as_frame=True).frame, []
        frame.to_csv(folder / "public.csv", index=False)
        for fold in range(5):
            L.seed_everything(fold, verbose=False)
            shared = {"normalize": "standard", "fold": fold, "num_folds": 5, "cache_dir": folder}
            data = MemmapDataModule(folder / "public.csv", "target", categorical="codes", **shared)
            quiet = (
                "logger",
                "enable_checkpointing",
                "enable_progress_bar",
                "enable_model_summary",
            )
            trainer = L.Trainer(max_epochs=10, accelerator="cpu", **dict.fromkeys(quiet, False))
            trainer.fit(MLP(data.num_features, data.num_outputs), data)
            train, val = (frame.iloc[data.parts[name].rows.array()] for name in ("train", "val"))
            scaler = StandardScaler().fit(train.iloc[:, :-1])
            peer = MLPClassifier(random_state=fold)
            peer.fit(scaler.transform(train.iloc[:, :-1]), train.target)
            theirs = peer.score(scaler.transform(val.iloc[:, :-1]), val.target)
            scores.append((float(trainer.callback_metrics["val_accuracy"]), theirs))
        rows.append([load.__name__, *(f"{100 * mean:.1f}" for mean in np.mean(scores, 0))])
    print_table(["Accuracy over five folds", "The recipe's MLP", "scikit-learn's MLP"], rows)


def main():
    parts = {"csv": first_batch, "windows": windows, "accuracy": accuracy}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    print_setting("torch", "pyarrow", "pandas", "scikit-learn")
    for name in [options.part] if options.part else parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), options)


if __name__ == "__main__":
    main()
