"""The loop that all fuzzers share: damage valid inputs at random, and keep those that crash.

A target takes bytes and a folder to write them into. It may return, or raise `DataError`. Any
other exception is a fault, and so is a run that takes too long.
"""

import argparse
import faulthandler
import random
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from datamodules.errors import DataError

Target = Callable[[bytes, Path], object]

SLOW_SECONDS = 5
HUNG_SECONDS = 120
_EXTREMES = (b"\0", b"\xff", b"\x80", b"\0\0\0\0", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f")


def mutate(data: bytes, rng: random.Random, insertions: Sequence[bytes]) -> bytes:
    """Makes one random change. `insertions` are byte strings that mean something to the parser."""
    start = rng.randint(0, len(data))
    end = min(len(data), start + rng.choice((1, 1, 2, 4, 16, 256)))
    before, chosen, after = data[:start], data[start:end], data[end:]
    insertion = rng.choice(insertions)
    match rng.randrange(8):
        case 0:
            return before + bytes(byte ^ (1 << rng.randrange(8)) for byte in chosen) + after
        case 1:
            return before + rng.randbytes(len(chosen)) + after
        case 2:
            return before + after
        case 3:
            return before + chosen * rng.choice((2, 3, 50, 2000)) + after
        case 4:
            return before + insertion + data[start + len(insertion) :]
        case 5:
            return before
        case _:
            return before + insertion + chosen + after


def run(
    target: Target,
    examples: Sequence[bytes],
    tokens: Sequence[bytes] = (),
    allowed: tuple[type[Exception], ...] = (DataError,),
) -> None:
    """Fuzzes for `--seconds`, saves one input for each distinct fault, and exits with 1 if any.

    Args:
        target: Reads one input.
        examples: Valid inputs, from which all others are made.
        tokens: Pieces of the format's syntax, which are inserted at random.
        allowed: The exceptions with which the target may refuse an input.
    """
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replay", type=Path, help="Run one saved input, and show its traceback.")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="fuzz-"))
    if options.replay:
        target(options.replay.read_bytes(), folder)
        return
    print(f"If the process dies, the input that killed it is {folder / 'current'}.", flush=True)
    faulthandler.enable()
    rng, insertions = random.Random(options.seed), (*tokens, *_EXTREMES)
    for example in examples:  # They must pass, and this compiles any kernels before the clock runs.
        target(example, folder)
    faults: set[str] = set()
    runs, refused, deadline = 0, 0, time.monotonic() + options.seconds
    while time.monotonic() < deadline:
        data = rng.choice(examples)
        for _ in range(rng.choice((1, 1, 2, 3, 6))):
            data = mutate(data, rng, insertions)
        (folder / "current").write_bytes(data)
        faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True)
        runs, started, fault = runs + 1, time.process_time(), None
        try:
            target(data, folder)
        except allowed:
            refused += 1
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            fault = f"{type(error).__name__} at {frame.filename}:{frame.lineno}"
        if time.process_time() - started > SLOW_SECONDS:
            fault = f"More than {SLOW_SECONDS} s"
        if fault and fault not in faults:
            faults.add(fault)
            saved = shutil.copy(folder / "current", folder / f"fault-{len(faults)}")
            print(f"{fault}. See it with --replay {saved}", flush=True)
    faulthandler.cancel_dump_traceback_later()
    print(f"{runs:,} inputs, {refused:,} refused, {len(faults)} distinct faults.")
    if faults:
        sys.exit(1)
    shutil.rmtree(folder)
