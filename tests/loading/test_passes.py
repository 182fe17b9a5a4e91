import subprocess
import sys

UNFINISHED = """
import sys, numpy as np
from datamodules import MemmapDataModule

np.save(sys.argv[1], np.zeros((1000, 8), "f4"))
passes = []
for kind in ("process", "thread"):
    data = MemmapDataModule(sys.argv[1], batch_size=2, num_workers=2, worker_type=kind)
    passes.append(iter(data.train_dataloader()))
print([len(next(batches)) for batches in passes])
"""


def test_a_script_may_end_in_the_middle_of_a_pass_without_a_traceback(tmp_path):
    command = [sys.executable, "-c", UNFINISHED, tmp_path / "x.npy"]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    assert ended.stdout == "[2, 2]\n" and "Traceback" not in ended.stderr
