"""The commands that are about data. Their arguments and docstrings become options and help."""

from typing import Any

from datamodules.cache.executors import TASKS_IN_FLIGHT
from datamodules.common.extras import import_extra
from datamodules.errors import DataError
from datamodules.tuning import search

_TASKS_A_THREAD = 3


def prepare(cli: Any, cluster: str | None = None) -> None:
    """Scan, clean and cache the data, and print a summary.

    Args:
        cluster: Build the cache on Dask: the scheduler's address, such as tcp://HOST:8786.
    """
    if cluster is None:
        cli.datamodule.prepare_data()
    else:
        _prepare_on_dask(cli.datamodule, cluster)
    print(cli.datamodule.summary())


def inspect(cli: Any, out: str = "report") -> None:
    """Show what the data holds and what is wrong with it.

    Args:
        out: The folder to write report.html and issues.csv into.
    """
    cli.datamodule.inspect(out)


def tune(cli: Any, out: str = "tuned.yaml", seconds: float = 40) -> None:
    """Find the best loader settings and, given a model, the largest batch.

    Args:
        out: The config file to write.
        seconds: About how long to take, once the data is prepared.
    """
    options, per_device, path = {}, None, search.claim_config(out)
    if cli.model is not None:
        options = {"accelerator": cli.trainer.accelerator, "precision": cli.trainer.precision}
        if effective := cli.config.effective_batch_size:
            per_device = max(effective // cli.trainer.world_size, 1)
    tuning = search.tune(cli.datamodule, cli.model, seconds, options, per_device)
    print(tuning)
    tuning.write(path, cli.config.data.get("class_path"))


def _prepare_on_dask(datamodule: Any, address: str) -> None:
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
        datamodule.prepare(executor, max(_TASKS_A_THREAD * threads, TASKS_IN_FLIGHT))
