"""Stands in for other machines."""

from concurrent.futures import Executor, Future


class WithoutTheCache(Executor):
    """Runs each task at once, while the cache's folder is out of sight."""

    def __init__(self, cache_dir):
        self.cache_dir, self.tasks = cache_dir, 0

    def submit(self, function, *arguments):
        self.tasks += 1
        future = Future()
        hidden = self.cache_dir.rename(self.cache_dir.with_name("hidden"))
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        finally:
            hidden.rename(self.cache_dir)
        return future


def entries_in(cache_dir):
    """The bytes of every file of the entries whose units can be built elsewhere."""
    kinds = ("images", "masks", "chat*", "preference*", "tokens", "table")
    paths = (path for kind in kinds for path in cache_dir.glob(f"{kind}-{'?' * 20}/*/*"))
    return {path.relative_to(cache_dir): path.read_bytes() for path in paths}
