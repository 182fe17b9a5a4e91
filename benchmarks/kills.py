"""Kills a recipe at random moments, resumes it, and compares its weights with an unbroken run's.

python -m benchmarks.kills [--kills 30] [--seed 0]

The recipe is the MLP, with dropout and three batches in a step, on one rank and on two. Each run
is forked from this process, which has done the imports.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import socket
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # Every optimiser imports it.

from benchmarks.harness import print_table
from datamodules import MemmapDataModule
from recipes.command_line.cli import run
from recipes.mlp import MLP

EPOCHS, BATCHES = 3, 20
OPTIONS = [
    *("--data.data=../x.npy", "--data.labels=../y.npy", "--data.val_split=0.2"),
    *("--model.hidden=[16]", "--model.dropout=0.3", "--checkpoint_minutes=0"),
    *(f"--trainer.max_epochs={EPOCHS}", "--trainer.accumulate_grad_batches=3"),
    *("--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"),
]
FORK = multiprocessing.get_context("fork")


def rank_main(folder, arguments, environment, batches_done):
    def count(model, *_):
        if model.global_rank == 0:
            batches_done.value += 1

    os.chdir(folder)
    os.environ.update(environment)
    log = os.open("log.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    torch.set_num_threads(1)
    MLP.on_train_batch_end = count
    run(MLP, MemmapDataModule, args=["fit", *arguments])


def start(folder, arguments, ranks):
    """The ranks' processes, and their count of batches."""
    folder.mkdir(exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    meeting |= {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1], "WORLD_SIZE": "2"}
    batches_done, processes = FORK.RawValue("i"), []
    for rank in map(str, range(ranks)):
        environment = meeting | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
        processes.append(
            FORK.Process(None, rank_main, args=(folder, arguments, environment, batches_done))
        )
        processes[-1].start()
    return processes, batches_done


def exit_codes(processes):
    for process in processes:
        process.join(180)
        process.kill()
    return [process.exitcode for process in processes]


def newest_checkpoint(folder):
    return max(folder.rglob("*.ckpt"), key=lambda path: path.stat().st_mtime_ns, default=None)


def final_weights(folder, arguments, ranks):
    if any(exit_codes(start(folder, arguments, ranks)[0])):
        raise RuntimeError((folder / "log.txt").read_text()[-3000:])
    weights = torch.load(newest_checkpoint(folder), weights_only=True)["state_dict"]
    return torch.cat([values.flatten() for values in weights.values()])


def options_for(ranks):
    return [*OPTIONS, f"--trainer.devices={ranks}", f"--data.batch_size={16 // ranks}"]


def kill_and_resume(folder, ranks, number, choose):
    """The weights in the end, or None if the run was over before the signal came."""
    processes, batches_done = start(folder, options_for(ranks), ranks)
    moment = choose.randrange(1, EPOCHS * BATCHES - 10)
    while batches_done.value < moment and all(process.is_alive() for process in processes):
        time.sleep(0.001)
    time.sleep(choose.uniform(0, 0.01))
    # SIGTERM may reach any of the ranks. After SIGKILL, a launcher kills the others too.
    count = ranks if number == signal.SIGKILL else choose.randint(1, ranks)
    for process in choose.sample(processes, count):
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)
    codes = exit_codes(processes)
    if codes == [0] * ranks:
        return None
    checkpoint = newest_checkpoint(folder)
    if number == signal.SIGTERM and not (codes == [143] * ranks and "stopped" in checkpoint.name):
        raise RuntimeError(f"{codes}: {(folder / 'log.txt').read_text()[-3000:]}")
    if checkpoint.name.startswith(f"epoch={EPOCHS - 1}-"):  # It has no steps left to resume.
        return None
    return final_weights(folder, [f"--ckpt_path={checkpoint}"], ranks)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    choose, tried, exact = random.Random(arguments.seed), Counter(), Counter()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        os.environ["DATAMODULES_CACHE"] = str(root / "cache")
        rows = np.random.default_rng(0).normal(size=(20 * BATCHES, 8)).astype(np.float32)
        np.save(root / "x.npy", rows)
        np.save(root / "y.npy", rows[:, :4].argmax(1))
        unbroken = {n: final_weights(root / f"whole{n}", options_for(n), n) for n in (1, 2)}
        cases = itertools.cycle(itertools.product((1, 2), (signal.SIGTERM, signal.SIGKILL)))
        for attempt, (ranks, number) in enumerate(cases):
            if tried.total() == arguments.kills:
                break
            weights = kill_and_resume(root / str(attempt), ranks, number, choose)
            if weights is not None:
                tried[ranks, number.name] += 1
                exact[ranks, number.name] += torch.equal(weights, unbroken[ranks])
                print(f"{exact.total()} of {tried.total()}", end="\r", flush=True)
    print_table(
        ["Ranks", "Signal", "Kills", "Resumed to the same weights"],
        [[*case, count, exact[case]] for case, count in tried.items()],
    )


if __name__ == "__main__":
    main()
