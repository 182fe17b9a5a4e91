"""Runs a test's function on two DDP ranks."""

import os
import socket
import subprocess
import sys
import time


def on_two_ranks(module, *arguments):
    """Run `python -m module` as two ranks on this machine, and fail if either does."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2"}
    shared |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    ranks = [
        subprocess.Popen(command, env=os.environ | shared | {"LOCAL_RANK": rank, "RANK": rank})
        for rank in "01"
    ]
    try:
        # A rank that fails would leave the other waiting.
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.1)
        assert codes == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
