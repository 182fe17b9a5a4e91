"""The Trainer of the command line, with the commands that are about data alone."""

from contextlib import nullcontext
from typing import Any

import lightning as L

from recipes.command_line.cluster import building_on_dask


class RecipeTrainer(L.Trainer):
    """LightningCLI makes a command of each method, with its arguments and help."""

    @staticmethod
    def prepare(model: Any, datamodule: Any, cluster: str | None = None) -> None:
        """Scan, clean and cache the data, and print a summary.

        Args:
            cluster: Build the cache on Dask: the scheduler's address, such as tcp://HOST:8786.
        """
        with nullcontext() if cluster is None else building_on_dask(cluster):
            datamodule.prepare_data()
        print(datamodule.summary())

    @staticmethod
    def inspect(model: Any, datamodule: Any, out: str = "report") -> None:
        """Show what the data holds and what is wrong with it.

        Args:
            out: The folder to write report.html and issues.csv into.
        """
        datamodule.inspect(out)

    @staticmethod
    def tune(model: Any, datamodule: Any, out: str = "tuned.yaml", seconds: float = 40) -> None:
        """Find the best loader settings and, given a model, the largest batch.

        Args:
            out: The config file to write.
            seconds: About how long to take, once the data is prepared.
        """
        datamodule.tune(model, out, seconds)
