"""Prepares data on a Dask cluster that the user has started."""

from collections.abc import Iterator
from contextlib import contextmanager

from datamodules.cache.executors import TASKS_IN_FLIGHT, building_on
from datamodules.common.extras import import_extra
from datamodules.errors import DataError

_TASKS_A_THREAD = 3


@contextmanager
def building_on_dask(address: str) -> Iterator[None]:
    """Within the block, caches are built by the workers of the scheduler at `address`."""
    distributed = import_extra("distributed", "--cluster")
    try:
        if not address.strip():
            raise ValueError("the address is empty")  # Dask would start a cluster of its own.
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DataError(
            f"No Dask scheduler answers at {address!r} ({error}). Start one with `dask scheduler`, "
            "and give --cluster the address that it prints."
        ) from None
    with client:
        if not (threads := sum(client.nthreads().values())):
            print(f"The cluster at {address} has no workers yet. Waiting for them.", flush=True)
        # Dask would otherwise hash the arguments of every task, to name it.
        executor = client.get_executor(pure=False)
        with building_on(executor, max(_TASKS_A_THREAD * threads, TASKS_IN_FLIGHT)):
            yield
