"""Moving batches to a CUDA device while it is busy with the previous step."""

from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.nn.utils.rnn import PackedSequence

from datamodules.loading.source import Step

RESIDENT_SHARE = 0.1


def map_tensors(function: Callable[[torch.Tensor], Any], batch: Any) -> Any:
    def apply(value: torch.Tensor | PackedSequence) -> Any:
        if isinstance(value, torch.Tensor):
            return function(value)
        # Its batch sizes have to stay on the CPU.
        data, *orders = map_tensors(function, (value.data, *value[2:]))
        return PackedSequence(data, value.batch_sizes, *orders)

    return apply_to_collection(batch, (torch.Tensor, PackedSequence), apply, allow_frozen=True)


def tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, tuple | list | Mapping):
        for value in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tensors_in(value)


def tensor_bytes(batch: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))


def pin(batch: Any) -> Any:
    return map_tensors(lambda t: t.pin_memory() if t.is_cpu and not t.is_sparse else t, batch)


def fits_on(device: torch.device, size: int) -> bool:
    """Whether data of this size may stay on the device for the whole run."""
    return size <= RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]


def move_ahead(
    batches: Iterator[tuple[Step, Any]], device: torch.device
) -> Generator[tuple[Step, Any], None, None]:
    """Copy each batch on a side stream, one batch early. The host never waits for the device."""
    side = torch.cuda.Stream(device)

    def start(batch: Any) -> tuple[Any, list[torch.Tensor], torch.cuda.Event]:
        copies = []

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            copies.append(tensor.to(device, non_blocking=True))
            return copies[-1]

        with torch.cuda.stream(side):
            return map_tensors(copy, batch), copies, side.record_event()

    def hand_over(batch: Any, copies: list[torch.Tensor], arrived: torch.cuda.Event) -> Any:
        consumer = torch.cuda.current_stream(device)
        consumer.wait_event(arrived)
        for tensor in copies:
            if not tensor.is_sparse:
                tensor.record_stream(consumer)  # Or the side stream could reuse its memory early.
        return batch

    previous = None
    for step, batch in batches:
        current = step, start(batch)
        if previous:
            yield previous[0], hand_over(*previous[1])
        previous = current
    if previous:
        yield previous[0], hand_over(*previous[1])
