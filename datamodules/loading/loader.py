"""The loader: plan, read, move, finish. `BaseLoader` is what it shares with that of streams."""

import atexit
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from datamodules.errors import DataError
from datamodules.loading import transfer
from datamodules.loading.lightning_internals import BatchIndices
from datamodules.loading.plan import Plan
from datamodules.loading.processes import ProcessPool
from datamodules.loading.rest_of_epoch import EpochSegment, StepShape, rest_of_epoch
from datamodules.loading.run import Run, warn_accelerate_of_uneven_batches
from datamodules.loading.settings import Execution, WorkerSettings
from datamodules.loading.source import Source, Step
from datamodules.loading.threads import map_on_threads

_all_passes: weakref.WeakSet[Any] = weakref.WeakSet()
Reads = Generator[tuple[Step, Any], None, None]
ReadAll = Callable[[Iterable[Step]], Reads]
# Reads the steps of a plan with `ReadAll`, once it has fetched them. It is told the node's ranks.
ReadAhead = Callable[[ReadAll, Iterator[Step], Plan, int], Reads]


class BaseLoader(ABC):
    """An iterable of batches. A pass is one iteration over it."""

    def __init__(self, find_run: Callable[[], Run]) -> None:
        self._find_run = find_run
        self._passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._epoch: int | None = None  # That of the next pass, once there has been one.
        self._next_epoch_by_rank: dict[int, int] = {}
        self._first_epoch_by_rank: dict[int, int] = {}
        # The Trainer's epoch and batch when the last pass ran out, and that pass's cycle.
        self._last_cycle: tuple[int | None, int, int] | None = None

    @abstractmethod
    def _pass(self) -> Generator[Any, None, None]:
        """One pass. It ends its workers in a `finally`, since Lightning may not run it out."""

    def __iter__(self) -> Generator[Any, None, None]:
        batches = self._pass()
        self._passes.add(batches)
        _all_passes.add(batches)
        return batches

    def count_epochs_with(self, next_epochs: dict[int, int]) -> None:
        """Go on after the last pass that any loader with this dict finished, on each rank.

        A Trainer counts epochs itself, so its passes leave no trace in it.
        """
        self._next_epoch_by_rank, self._first_epoch_by_rank = next_epochs, dict(next_epochs)

    def close(self) -> None:
        """End every pass and worker. The loader can still be used again."""
        for batches in list(self._passes):
            batches.close()

    def _next_epoch(self, run: Run) -> int:
        if run.epoch is not None:
            return run.epoch
        return self._first_epoch_by_rank.get(run.rank, 0) if self._epoch is None else self._epoch

    def _count_epoch(self, run: Run, epoch: int) -> None:
        if run.epoch is None:
            self._next_epoch_by_rank[run.rank] = epoch + 1

    def _end_pass(self, run: Run, epoch: int, cycle: int) -> None:
        self._count_epoch(run, epoch)
        now = self._find_run()
        self._last_cycle = (now.epoch, now.resumed_step, cycle) if now.resumed_step else None

    def _next_cycle(self, run: Run) -> int:
        """How often a `CombinedLoader` has run this loader out in this epoch, if it just did."""
        if self._last_cycle and self._last_cycle[:2] == (run.epoch, run.resumed_step):
            return self._last_cycle[2] + 1
        return 0


@atexit.register
def _end_unfinished_passes() -> None:
    """Left to the garbage collector, their clean-up would run when modules are half gone."""
    for batches in list(_all_passes):
        if not batches.gi_running:
            batches.close()


class Loader(BaseLoader):
    """Finished batches of one split. Each new pass over a training loader is the next epoch.

    Ranks, device and epoch are looked up at a pass's first `next()`, because Lightning makes its
    iterators before it knows them.

    Attributes:
        dataset: The split of the user's own data set, if there is one. Otherwise it has only a
            length: the number of samples in an epoch, over all ranks.
        batch_sampler: In prediction, where Lightning finds the rows of each batch.
    """

    def __init__(
        self,
        source: Source,
        plan: Plan,
        settings: WorkerSettings,
        find_run: Callable[[], Run] = Run,
        read_ahead: ReadAhead | None = None,
    ) -> None:
        super().__init__(find_run)
        self.source, self.settings = source, settings
        self._plan, self._read_ahead = plan, read_ahead
        self.order, self.split, self.batch_size = plan.order, plan.split, plan.batch_size
        self.drop_last = plan.drop_last and plan.split == "train"
        self.dataset: Sized = plan.order
        self._has_resumed = False
        self.batch_sampler = BatchIndices() if plan.split == "predict" else None
        self._step = 0  # Where the next pass begins.
        self._position: tuple[int, int] | None = None  # The epoch and step of the next batch.
        self._current_plan: Plan | None = None
        self._earlier_segments: tuple[int, list[EpochSegment]] = -1, []
        self._residents: dict[torch.device, Source | None] = {}
        self._pool: ProcessPool | None = None

    @property
    def num_workers(self) -> int:
        return self.execution(self._find_run()).workers

    def __len__(self) -> int:
        return len(self.plan(self._find_run()))

    def plan(self, run: Run) -> Plan:
        plan = replace(
            self._plan,
            rank=run.rank,
            world_size=run.world_size,
            accumulate=run.accumulate,
            limit=run.limit if self.split == "train" else None,
        )
        epoch, earlier = self._earlier_segments
        return rest_of_epoch(plan, epoch, earlier) if self._next_epoch(run) <= epoch else plan

    def finish_epoch(self, epoch: int, earlier: Sequence[EpochSegment]) -> None:
        """In this epoch, give only the samples that segments on other ranks have left."""
        self._earlier_segments = epoch, list(earlier)

    def execution(self, run: Run, resident: Source | None = None) -> Execution:
        """The workers and prefetching that a pass uses."""
        steps, source = len(self.plan(run)), resident or self.source
        return self.settings.settle(
            source, self.batch_size, steps, run.device, run.ranks_on_node, bool(resident)
        )

    def loss_divisor(self, batch_idx: int) -> float:
        """Divide a training batch's summed loss by this to get one large batch's gradient."""
        return (self._current_plan or self.plan(self._find_run())).sample_divisor(batch_idx)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, when there is no Trainer to do so."""
        self.load_state_dict({"epoch": epoch, "step": 0})

    def state_dict(self) -> dict[str, Any]:
        """The place of the next batch, for resuming without a Trainer, on any number of ranks."""
        run = self._find_run()
        epoch, step = self._position or (self._next_epoch(run), 0)
        if not step or self.split != "train" or run.epoch is not None:
            return {"epoch": epoch, "step": step}
        earlier = self._earlier_segments[1] if self._earlier_segments[0] == epoch else []
        segments = [*earlier, EpochSegment(*self._shape(run), step)]
        shuffle = {"shard_rows": self.order.shards} if self.order.shards else {}
        return {"epoch": epoch, "step": step, "stretches": list(map(list, segments)), **shuffle}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        run, epoch, step = self._find_run(), state["epoch"], state["step"]
        if run.epoch is None:
            if "stretches" in state and state.get("shard_rows") != self.order.shards:
                raise DataError(
                    "This state is from the middle of an epoch that was shuffled in another way: "
                    "a cache at a URL is shuffled by its own shards, and a local one is not. Use "
                    "the cache_dir that it was saved with, or start the next epoch with set_epoch."
                )
            earlier = [EpochSegment(*saved) for saved in state.get("stretches", ())]
            if earlier and earlier[-1].shape == self._shape(run):
                earlier.pop()
            elif earlier:
                step = earlier[-1].stop_in(self._shape(run))
            self.finish_epoch(epoch if earlier else -1, earlier)
        self._position = self._epoch, self._step = epoch, step

    def _shape(self, run: Run) -> StepShape:
        return StepShape(run.world_size, self.batch_size, run.accumulate)

    def replace_source(self, source: Source) -> None:
        """Read the same rows from `source`, from the next pass on."""
        self.source, self._residents = source, {}

    def close(self) -> None:
        super().close()
        if self._pool:
            self._pool.close()

    def __reduce__(self) -> tuple[Any, ...]:
        kept = ("_epoch", "_step", "_first_epoch_by_rank", "_earlier_segments", "dataset")
        place = {name: getattr(self, name) for name in kept}
        arguments = self.source, self._plan, self.settings, self._find_run, self._read_ahead
        return Loader, arguments, place

    def _pass(self) -> Generator[Any, None, None]:
        run = self._find_run()
        plan = self.plan(run)
        epoch, cycle, step = self._begin(run, len(plan))
        self._current_plan, last = plan, len(plan)
        if plan.split != "train" and run.world_size > 1 and not plan.is_even:
            warn_accelerate_of_uneven_batches()
        with ExitStack() as stack:
            for batch in self._batches(run, plan, epoch, cycle, step, stack):
                if self.batch_sampler is not None:
                    self.batch_sampler.add(step, batch[1])
                step += 1
                self._position = (epoch, step) if step < last else (epoch + 1, 0)
                # A loop may stop at the last batch. A look at the first is no epoch, though.
                if step == last > 1:
                    self._count_epoch(run, epoch)
                yield batch
        self._end_pass(run, epoch, cycle)

    def _begin(self, run: Run, steps: int) -> tuple[int, int, int]:
        """The epoch, the cycle within it and the step at which a pass begins."""
        if self.split != "train":
            return 0, 0, 0
        epoch, cycle, step = self._next_epoch(run), self._next_cycle(run), 0
        if run.epoch is None:
            step = self._step
        elif not cycle and not self._has_resumed:
            cycle, step = divmod(run.resumed_step, steps)
            self._has_resumed = run.resumed_step > 0
        self._epoch, self._step = epoch + 1, 0
        return epoch, cycle, step

    def _batches(
        self, run: Run, plan: Plan, epoch: int, cycle: int, first_step: int, stack: ExitStack
    ) -> Iterator[Any]:
        on_gpu = run.device.type == "cuda"
        if on_gpu and run.device not in self._residents:
            self._residents[run.device] = self.source.resident(run.device)
        resident = self._residents.get(run.device)
        source = resident or self.source
        execution = self.execution(run, resident)
        steps = source.look_ahead(plan.steps(epoch, first_step, execution.merge, cycle))
        if execution.splits_batches:
            helpers = stack.enter_context(ThreadPoolExecutor(execution.workers, "datamodules"))
            steps = _with_helpers(steps, helpers, execution.workers)
        moves = on_gpu and not resident
        # On a CPU, the thread that read a batch finishes it while it is still in its cache.
        finish_early = not moves and execution.kind != "process"

        def read(step: Step) -> tuple[Step, Any]:
            batch = source.read(step)
            if finish_early:
                batch = source.finish(batch, step)
            return step, transfer.pin(batch) if execution.pin and not resident else batch

        read_all = partial(self._read_all, read, execution)
        if self._read_ahead and not resident:
            batches = self._read_ahead(read_all, steps, plan, run.ranks_on_node)
        else:
            batches = read_all(steps)
        stack.enter_context(closing(batches))
        if execution.kind == "process" and execution.pin:  # What came by pipe is not pinned yet.
            batches = ((step, transfer.pin(batch)) for step, batch in batches)
        for step, batch in transfer.move_ahead(batches, run.device) if moves else batches:
            if not finish_early:
                batch = source.finish(batch, step)
            if step.split == "predict":
                batch = source.for_predicting(batch, torch.tensor(step.rows))
            if step.sizes:
                yield from _split_merged(batch, step.sizes)
            else:
                yield batch

    def _read_all(
        self, read: Callable[[Step], tuple[Step, Any]], execution: Execution, steps: Iterable[Step]
    ) -> Reads:
        if execution.kind == "thread":
            ahead = execution.workers * execution.prefetch_factor
            return map_on_threads(read, steps, execution.workers, ahead, execution.splits_batches)
        if execution.kind != "process":
            return (read(step) for step in steps)
        return self._read_in_processes(execution, steps)

    def _read_in_processes(self, execution: Execution, steps: Iterable[Step]) -> Reads:
        # A pass borrows the idle pool, so that two passes at once never share workers.
        pool, self._pool = self._pool, None
        if pool and (pool.source is not self.source or pool.execution != execution):
            pool.close()
            pool = None
        pool = pool or ProcessPool(self.source, execution)
        try:
            yield from pool.read(steps)
        finally:
            self._pool = pool


def _with_helpers(steps: Iterator[Step], pool: ThreadPoolExecutor, workers: int) -> Iterator[Step]:
    """Let a pass's first batches use the threads that are still idle, so that it starts early."""
    for number, step in enumerate(steps, 1):
        if number < workers:
            step.helpers = pool, -(-workers // number)
        yield step


def _split_merged(batch: Any, sizes: list[int]) -> Iterable[Any]:
    """The batches of a merged step."""
    if isinstance(batch, torch.Tensor):
        # Unlike `split`, this lets one piece be changed in place while autograd holds another.
        return batch.unsafe_split_with_sizes(sizes)
    if isinstance(batch, dict):
        columns = _split_merged(tuple(batch.values()), sizes)
        return (dict(zip(batch, values, strict=True)) for values in columns)
    return zip(*(_split_merged(column, sizes) for column in batch), strict=True)
