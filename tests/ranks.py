"""Runs a test module as two ranks, on this machine's loopback."""

import os
import socket
import subprocess
import sys
import time


def _launch(launcher, rank, port):
    """The start of the command, and the environment, that make a process this rank."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    if launcher == "torchrun":
        nodes = ["--nnodes=2", f"--node-rank={rank}", "--nproc-per-node=1"]
        address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
        return ["-m", "torch.distributed.run", *nodes, *address], {}
    if launcher == "slurm":
        job = {"NTASKS": "2", "JOB_NAME": "test", "NODELIST": "127.0.0.1", "LOCALID": "0"}
        job |= {"NTASKS_PER_NODE": "1", "NNODES": "2", "PROCID": rank, "NODEID": rank}
        return [], meeting | {f"SLURM_{name}": value for name, value in job.items()}
    return [], meeting | {"WORLD_SIZE": "2", "LOCAL_RANK": rank, "RANK": rank}


def on_two_ranks(module, *arguments, launcher=None):
    """Run `python -m module` twice, and fail if either does.

    They are two devices of one node or, under "torchrun" or "slurm", two nodes.
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    shared = os.environ | {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1],
    }
    ranks = []
    try:
        for rank in "01":
            start, own = _launch(launcher, rank, port)
            command = [sys.executable, *start, "-m", module, *map(str, arguments)]
            ranks.append(subprocess.Popen(command, env=shared | own))
        # A rank that fails would leave the other waiting.
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.1)
        assert codes == [0, 0]
    finally:
        for rank in ranks:
            rank.terminate()
        time.sleep(0.1)
        for rank in ranks:
            rank.kill()
