"""Files that grow together in a cache draft, and go on from the last commit after a kill."""

import json
import os
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

_NAME = "journal.json"


class Journal:
    """For `Cache.entry(..., resumable=True)`, when the work comes in a fixed order of units.

        with Journal(draft.folder) as journal:
            for unit in islice(units, journal.done, None):
                journal.append("tokens", work(unit))
                journal.commit()

    Attributes:
        done: How many units are committed.
        state: JSON values that are saved with each commit, such as running counts.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, IO[bytes]] = {}
        saved = self._last_commit()
        self.done: int = saved["done"]
        self.state: dict[str, Any] = saved["state"]
        self._sizes: dict[str, int] = saved["sizes"]
        for path in folder.iterdir():
            if path.name in self._sizes:
                os.truncate(path, self._sizes[path.name])
            elif path.name != _NAME or not self.done:
                path.unlink()

    def append(self, name: str, data: np.ndarray | bytes) -> None:
        if name not in self._files:
            self._files[name] = (self.folder / name).open("ab")
        written = self._files[name].write(data if isinstance(data, bytes) else data.data)
        self._sizes[name] = self.size(name) + written

    def size(self, name: str) -> int:
        """The bytes in a file so far."""
        return self._sizes.get(name, 0)

    def commit(self) -> None:
        """Marks one more unit as done. The files can be read afterwards."""
        for file in self._files.values():
            file.flush()
        self.done += 1
        draft = self.folder / f"{_NAME}.new"
        draft.write_text(json.dumps({"done": self.done, "state": self.state, "sizes": self._sizes}))
        draft.replace(self.folder / _NAME)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files.values():
            file.close()
        (self.folder / _NAME).unlink(missing_ok=True)

    def _last_commit(self) -> dict[str, Any]:
        try:
            saved = json.loads((self.folder / _NAME).read_bytes())
            sizes = saved["sizes"].items()
            if all((self.folder / name).stat().st_size >= size for name, size in sizes):
                return saved
        except (OSError, ValueError):
            pass
        return {"done": 0, "state": {}, "sizes": {}}
