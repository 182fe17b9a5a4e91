"""Several ranks: they agree on their data, share out streams, and stop after the same batch."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any
from weakref import WeakValueDictionary

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_warn

from datamodules.common.plain_text import printable
from datamodules.errors import DataError
from datamodules.loading.lightning_internals import stop_as_on_sigterm
from datamodules.loading.run import CPU, distributed_ranks, gather_from_all_ranks

Described = Mapping[str, str]
_FOR_EVER = timedelta(days=365)
_WAIT_AFTER_EXCEPTION = timedelta(seconds=20)
# Only torch may keep a group alive. Its threads would otherwise outlive `destroy_process_group`,
# and one that frees a tensor while Python exits aborts the process.
_cpu_groups: WeakValueDictionary[int, Any] = WeakValueDictionary()


def agree(prepare: Callable[[], Described], waits_for_ever: bool = False) -> None:
    """Call `prepare` on every rank, and raise on all of them if any fails or they differ.

    Args:
        prepare: Prepares this rank's data, and describes it and its settings by name.
        waits_for_ever: Wait for a slow rank beyond the process group's timeout, as nodes that each
            build a cache may finish hours apart. A rank that dies still ends the wait.
    """
    if distributed_ranks()[1] == 1:
        prepare()
        return
    group = dist.new_group(backend="gloo", timeout=_FOR_EVER) if waits_for_ever else None
    try:
        described = dict(prepare())
    except Exception as error:
        # The other ranks are waiting for this.
        gather_from_all_ranks(f"{type(error).__name__}: {error}", group)
        raise
    else:
        outcomes = gather_from_all_ranks(described, group)
    finally:
        if group is not None:
            dist.destroy_process_group(group)
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, str):
            raise DataError(f"Rank {rank} could not prepare its data. {outcome}")
    refuse_differences(outcomes)


def refuse_differences(ranks: list[Described]) -> None:
    """Name what differs between rank 0 and the first rank that is unlike it."""
    first = ranks[0]
    for rank, other in enumerate(ranks):
        differences = "; ".join(
            f"{name} is {first.get(name, 'missing')} on rank 0 and "
            f"{other.get(name, 'missing')} on rank {rank}"
            for name in {**first, **other}
            if first.get(name) != other.get(name)
        )
        if differences:
            raise DataError(
                f"The ranks disagree: {printable(differences)}. Give every rank the same arguments "
                "and the same files, and start again once no files are being added or changed."
            )


class StopTogether:
    """Makes all ranks stop after the same batch, whichever of them gets SIGTERM, and whenever.

    Lightning's handler broadcasts from wherever the signal finds a rank, so the ranks' messages
    no longer match, and they hang or crash before a checkpoint is saved.
    """

    def __init__(self) -> None:
        """Make it in `setup`, on every rank, before Lightning has installed its handler."""
        self._users_handler = signal.getsignal(signal.SIGTERM)
        self._pid = os.getpid()
        self._was_signalled = False
        self._group: Any = dist.new_group(backend="gloo", timeout=_WAIT_AFTER_EXCEPTION)

    def take_over_sigterm(self) -> None:
        """Lightning puts the user's handler back when the run ends."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._on_sigterm)

    def poll(self, trainer: L.Trainer) -> None:
        flag = torch.tensor(int(self._was_signalled), device=trainer.strategy.root_device)
        dist.all_reduce(flag, dist.ReduceOp.MAX)
        if flag.item():
            stop_as_on_sigterm(trainer)

    def gather_after_exception(self, own: Any) -> list[Any] | None:
        """Every rank's value, or None if some rank does not arrive soon."""
        try:
            return gather_from_all_ranks(own, self._group)
        except RuntimeError:
            return None

    def close(self) -> None:
        dist.destroy_process_group(self._group)

    def _on_sigterm(self, number: int, frame: Any) -> None:
        if os.getpid() != self._pid:  # A process that was forked from this one must still end.
            os._exit(128 + number)
        self._was_signalled = True
        if callable(self._users_handler):
            self._users_handler(number, frame)


def _cpu_group() -> Any:
    """Talking over Gloo keeps the GPU out of it."""
    if (group := _cpu_groups.get(id(dist.group.WORLD))) is None:
        group = _cpu_groups[id(dist.group.WORLD)] = dist.new_group(backend="gloo")
    return group


def _numbers_of_all_ranks(number: int) -> list[int]:
    numbers = [torch.zeros((), dtype=torch.int64) for _ in range(dist.get_world_size())]
    dist.all_gather(numbers, torch.tensor(int(number)), group=_cpu_group())
    return [int(number) for number in numbers]


def differ(number: int) -> bool:
    """Whether some rank has another number."""
    return len(set(_numbers_of_all_ranks(number))) > 1


def from_rank_zero(value: Any) -> Any:
    objects = [value]
    dist.broadcast_object_list(objects, 0, _cpu_group(), CPU)
    return objects[0]


def in_step(batches: Iterator[Any], training: bool, fresh: bool) -> Iterator[Any]:
    """This rank's batches. Once its own run out, ranks that have more hand it theirs.

    Fewer batches than there are ranks may be left at the end. Training goes without them, since
    a step needs every rank; in evaluation the ranks that hold them take one more step.
    """
    while True:
        batch, holders = _share(batches)
        if len(holders) == dist.get_world_size():
            fresh = False
            yield batch
            continue
        if fresh and holders:
            raise DataError(
                f"The stream has {len(holders)} batches for {dist.get_world_size()} ranks, so a "
                "rank would get none. Lower batch_size, or use fewer devices."
            )
        if holders and training:
            rank_zero_warn(f"The stream's last {len(holders)} batches are too few for a step.")
        elif batch is not None:
            yield batch
        return


def _share(batches: Iterator[Any]) -> tuple[Any, list[int]]:
    """A batch for as many ranks as can have one, and which ranks those are."""
    rank, group = dist.get_rank(), _cpu_group()
    batch = next(batches, None)
    has = _numbers_of_all_ranks(batch is not None)
    senders = [other for other, yes in enumerate(has) if yes]
    receivers = [other for other, yes in enumerate(has) if not yes]
    while receivers and senders:
        asked = senders[: len(receivers)]
        spare = next(batches, None) if rank in asked else None
        offers = _numbers_of_all_ranks(spare is not None)
        for sender in asked:
            if not offers[sender]:
                senders.remove(sender)
                continue
            receiver, objects = receivers.pop(0), [spare]
            if rank == sender:
                dist.send_object_list(objects, receiver, group, device=CPU)
            elif rank == receiver:
                dist.recv_object_list(objects, sender, group, device=CPU)
                batch = objects[0]
    return batch, [other for other in range(len(has)) if other not in receivers]
