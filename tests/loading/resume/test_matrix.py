"""Every way to be stopped, at every kind of place, ends with the weights of an unbroken run."""

import itertools
import json
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from datamodules import DataError
from recipes.sharding import NAME as FSDP2
from tests.loading.resume.support import BATCHES, Sensitive, data, fit
from tests.ranks import on_two_ranks

SCHEDULERS = ("step", "epoch", "plateau")
KINDS = ("map", "stream")
CAUSES = ("callback", "exception", "sigterm")
# The batch of the second epoch in which the run is stopped.
PLACES = {"mid-window": 2, "mid-epoch": 1, "epoch-end": BATCHES - 1}


class Stop(L.Callback):
    """Only the last rank gets the signal, in the middle of a batch."""

    def __init__(self, cause, batch, path):
        self.cause, self.batch, self.path = cause, batch, path
        self.is_due = False

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.is_due = (trainer.current_epoch, batch_idx) == (1, self.batch)

    def on_before_backward(self, trainer, model, loss):
        if (
            self.is_due
            and self.cause == "sigterm"
            and trainer.global_rank == trainer.world_size - 1
        ):
            os.kill(os.getpid(), signal.SIGTERM)

    def on_train_batch_end(self, trainer, *_):
        if self.is_due and self.cause == "exception":
            raise InterruptedError
        if self.is_due and self.cause == "callback":
            trainer.save_checkpoint(self.path)


def inexact_cells(folder, scheduler, kind, ranks=1, **options):
    """The causes and places from which a resumed run ends elsewhere than the unbroken one."""

    def run(checkpoint=None, callbacks=()):
        saves = any(isinstance(callback, OnExceptionCheckpoint) for callback in callbacks)
        settings = options | {"callbacks": list(callbacks), "enable_checkpointing": saves}
        return fit(Sensitive(scheduler), data(kind, ranks), checkpoint, **settings).values()

    cells = list(itertools.product(CAUSES, PLACES.items()))
    if ranks > 1 and scheduler != "plateau":  # To save time, each cause and each place once.
        cells = cells[::4] if scheduler == "step" else cells[2:7:2]
    stops = {
        f"{cause}-{place}": Stop(cause, batch, folder / f"{cause}-{place}.ckpt")
        for cause, (place, batch) in cells
    }
    unbroken = run(callbacks=[stop for stop in stops.values() if stop.cause == "callback"])
    for name, stop in stops.items():
        if stop.cause != "callback":
            with pytest.raises(SystemExit if stop.cause == "sigterm" else InterruptedError):
                run(callbacks=[stop, OnExceptionCheckpoint(folder, name)])
    return [name for name, stop in stops.items() if not torch.equal(run(stop.path), unbroken)]


@pytest.mark.filterwarnings("ignore:.*was called without a model", "ignore:.*no last checkpoint")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scheduler", [*SCHEDULERS, "plateau-on-training", "plateau-by-step"])
def test_one_device(tmp_path, scheduler, kind):
    assert inexact_cells(tmp_path, scheduler, kind) == []


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("matrix")
    on_two_ranks(__name__, folder)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("strategy", ["ddp", FSDP2])
def test_two_ranks(two_ranks, strategy, scheduler, kind):
    assert [rank[f"{strategy}-{scheduler}-{kind}"] for rank in two_ranks] == [[], []]


def test_an_exception_on_one_rank_alone_is_refused_with_the_reason(two_ranks):
    assert all("did not stop all ranks in the same step" in rank["alone"] for rank in two_ranks)


def refusal_after_a_lone_exception(folder):
    class Alone(L.Callback):
        def on_exception(self, trainer, model, exception):
            if trainer.is_global_zero:
                trainer.save_checkpoint(folder / "alone.ckpt")
            else:
                trainer.strategy.barrier()  # The one that ends rank 0's saving.

    options = {"devices": 2, "strategy": "ddp"}
    patience = "datamodules.loading.ranks._WAIT_AFTER_EXCEPTION"
    with pytest.raises(InterruptedError), mock.patch(patience, timedelta(seconds=3)):
        fit(Sensitive(), data(ranks=2), callbacks=[Stop("exception", 1, None), Alone()], **options)
    with pytest.raises(DataError) as refusal:
        fit(Sensitive(), data(ranks=2), folder / "alone.ckpt", **options)
    return str(refusal.value)


if __name__ == "__main__":
    root, results = Path(sys.argv[1]), {}
    for strategy, scheduler, kind in itertools.product(["ddp", FSDP2], SCHEDULERS, KINDS):
        name = f"{strategy}-{scheduler}-{kind}"
        results[name] = inexact_cells(root / name, scheduler, kind, 2, devices=2, strategy=strategy)
    results["alone"] = refusal_after_a_lone_exception(root)
    (root / f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))
