"""Two nodes against one process. torchrun's nodes have a cache each; SLURM's share one."""

import os
import pickle
import sys
from itertools import chain
from pathlib import Path

import lightning as L
import pytest
import torch
from torchmetrics import MeanMetric

from tests.promises.case import all_cases
from tests.ranks import on_two_ranks
from tests.training import quiet_trainer


class Recording(L.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.case, self.steps, self.mean = case, [], MeanMetric()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch, batch_idx):
        self.steps.append(self.case.ids(batch))
        return self.weight.sum()

    def validation_step(self, batch, batch_idx):
        samples = [sum(repr(sample).encode()) % 1000 for sample in self.case.ids(batch)]
        self.mean.update(torch.tensor(samples, dtype=torch.float32))
        self.log("mean", self.mean)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(case, batch_size, cache_dir=None, **options):
    model, trainer = Recording(case), quiet_trainer(max_epochs=2, **options)
    trainer.fit(model, case.make(batch_size=batch_size, cache_dir=cache_dir, **case.plain))
    return model.steps, trainer.callback_metrics["mean"].item()


def run_node(folder):
    node = os.environ.get("SLURM_NODEID") or os.environ["GROUP_RANK"]
    cache = folder / ("shared" if "SLURM_NODEID" in os.environ else f"cache{node}")
    options = {"num_nodes": 2, "devices": 1, "strategy": "ddp"}
    results = {kind: fit(kind(folder / kind.__name__), 4, cache, **options) for kind in all_cases()}
    (folder / f"node{node}").write_bytes(pickle.dumps(results))


@pytest.mark.parametrize("launcher", ["torchrun", "slurm"])
def test_two_nodes_take_the_steps_and_get_the_figures_of_one_process(tmp_path, launcher):
    cases = [kind(tmp_path / kind.__name__) for kind in all_cases()]
    for case in cases:
        case.folder.mkdir()
        case.write()
    on_two_ranks(__name__, tmp_path, launcher=launcher)
    nodes = [pickle.loads((tmp_path / f"node{node}").read_bytes()) for node in range(2)]
    for case in cases:
        steps, mean = fit(case, batch_size=8)
        (first, first_mean), (second, second_mean) = (node[type(case)] for node in nodes)
        together = [a + b for a, b in zip(first, second, strict=True)]
        if case.keeps_order:
            assert list(map(set, together)) == list(map(set, steps)), type(case).__name__
        else:  # Each batch comes from one bucket, so the steps depend on the batch size.
            assert sorted(chain(*together)) == sorted(chain(*steps))
        assert first_mean == second_mean == pytest.approx(mean)


if __name__ == "__main__":
    run_node(Path(sys.argv[1]))
