"""Every request to a URL, for sources and caches alike: one client, time limit and retry policy."""

import errno
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import fsspec
from fsspec import AbstractFileSystem

from datamodules.common.access import Access, protocol_of
from datamodules.common.extras import import_extra
from datamodules.errors import (
    DataError,
    MissingFileError,
    RefusedError,
    SourceError,
    UnreachableError,
)

Task = TypeVar("Task")
Result = TypeVar("Result")

REQUESTS_AT_ONCE = 32
# A read from S3 or from a web server fails when nothing has come for this long.
SILENCE_SECONDS = 15.0
# Uploads and other file systems have no such setting, so their whole request has a limit.
REQUEST_SECONDS, _LISTING_SECONDS = 600.0, 3600.0
# The wait doubles after each attempt, and none starts once the patience is spent.
FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS, _PATIENCE_SECONDS = 1.0, 16, 60
# A server that has not answered once is more likely misspelt than down.
_ATTEMPTS, _ATTEMPTS_AT_FIRST = 7, 3

_LASTING_ERRORS = (
    *(IsADirectoryError, NotADirectoryError, ImportError),
    *(LookupError, TypeError, ValueError, MemoryError),
)
# An S3 client reads these once, so a user who corrects one needs a new client.
_S3_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE", "AWS_ENDPOINT_URL")
_SERVER = re.compile(r"(?:.*::)?[\w+-]+://[^/]*")

# By process, since a fork cannot use its parent's connections. Some releases of fsspec would make
# a client for each thread.
_clients: dict[tuple[Any, ...], AbstractFileSystem] = {}
_locks: dict[int, threading.Lock] = {}
_servers_that_answered: set[tuple[int, str]] = set()


def request(
    url: str,
    access: Access,
    call: Callable[[AbstractFileSystem, str], Result],
    action: str = "read",
) -> Result:
    """What `call(file_system, path)` returns. It is called again after a failure that may pass.

    Args:
        url: It holds no credentials, and is taken literally.
        action: "read", "listed", "written" or "deleted".

    Raises:
        MissingFileError, RefusedError, UnreachableError: Or else a `SourceError`. Each names the
            URL and the cause, and no secret.
    """
    server, deadline = (access.key, server_of(url)), time.monotonic() + _PATIENCE_SECONDS
    attempts = _ATTEMPTS if server in _servers_that_answered else _ATTEMPTS_AT_FIRST
    notices_silence = protocol_of(url) in ("s3", "https") and action != "written"
    limit = _LISTING_SECONDS if action == "listed" else REQUEST_SECONDS
    for attempt in range(1, attempts + 1):
        try:
            work = partial(call, *_resolve(url, access))
            result = work() if notices_silence else _within(limit, work)
        except DataError:
            raise
        except Exception as error:  # Each file system has errors of its own.
            failure = _explained(error, url, action, access)
            error.__traceback__ = None
        else:
            _servers_that_answered.add(server)
            return result
        is_last = attempt == attempts or time.monotonic() > deadline
        if is_last or not isinstance(failure, UnreachableError):
            break
        time.sleep(min(FIRST_WAIT_SECONDS * 2 ** (attempt - 1), _LONGEST_WAIT_SECONDS))
    try:
        raise failure  # Here it has no context, whose message may hold credentials.
    finally:  # An error in a cycle would keep the callers' frames, and their leases on the cache.
        del failure


def concurrently(
    work: Callable[[Task], Result], tasks: Iterable[Task], at_once: int = REQUESTS_AT_ONCE
) -> list[Result]:
    """Like `map`, for work that waits for a server. A failure cancels what has not begun."""
    results: list[Result] = []
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(at_once, "datamodules-remote")
    try:
        for task in tasks:
            pending.append(pool.submit(copy_context().run, work, task))
            if len(pending) > 8 * at_once:
                results.append(pending.popleft().result())
        return results + [future.result() for future in pending]
    finally:
        pool.shutdown(cancel_futures=True)


def server_of(url: str) -> str:
    """The URL up to its host or bucket."""
    match = _SERVER.match(url)
    return match[0] if match else "file://"


def _resolve(url: str, access: Access) -> tuple[AbstractFileSystem, str]:
    """The file system and the path in it. fsspec would take a "::" in a name for a chain."""
    protocol, server = protocol_of(url), server_of(url)
    user, query = access.secrets_for(url)
    user = quote(user, safe=":@%!$&'()*+,;=")
    options = access.options_for(protocol)
    if protocol == "https":
        url = quote(url, safe="/:%@!$&'()*+,;=[]").replace("://", f"://{user}", 1)
    elif protocol == "s3" and user:
        key, _, secret = user.removesuffix("@").partition(":")
        options |= {"key": unquote(key), "secret": unquote(secret)}
    else:
        server = server.replace("://", f"://{user}", 1) + query
    system = _client(protocol, server, options)
    return system, system._strip_protocol(re.sub(r"^(\w+::)+", "", url) + query)


def _client(protocol: str, server: str, options: dict[str, Any]) -> AbstractFileSystem:
    is_chain = "::" in server.partition("://")[0]  # As in "simplecache::s3://bucket".
    make = None if is_chain else {"s3": _s3_client, "https": _web_client}.get(protocol)
    variables = map(os.environ.get, _S3_VARIABLES if protocol == "s3" else ())
    place = protocol if make and "?" not in server else server  # These two serve any host.
    key = (os.getpid(), place, repr(options), SILENCE_SECONDS, *variables)
    with _locks.setdefault(os.getpid(), threading.Lock()):
        if key in _clients:
            return _clients[key]
        system = make(server, options) if make else fsspec.url_to_fs(server, **options)[0]
        if system.async_impl:  # Others, such as FTP, cannot be shared by threads.
            _clients[key] = system
        return system


def _s3_client(server: str, options: dict[str, Any]) -> AbstractFileSystem:
    import_extra("s3fs", f"Reaching {server.partition('?')[0]}")
    config = {
        "connect_timeout": SILENCE_SECONDS,
        "read_timeout": SILENCE_SECONDS,
        "retries": {"total_max_attempts": 1},
        "max_pool_connections": 2 * REQUESTS_AT_ONCE,
        # Some servers send a whole object's checksum with a part of it, and botocore then rejects
        # the part. What is read is checked by other means.
        "response_checksum_validation": "when_required",
    }
    # To read an object in several parts at once, s3fs would first ask for its size.
    options = {"use_listings_cache": False, "max_concurrency": 1, **options}
    options["config_kwargs"] = config | dict(options.get("config_kwargs") or {})
    system = fsspec.url_to_fs(server, **options | {"skip_instance_cache": True})[0]
    system.retries = 1  # The attempts of s3fs and of botocore would multiply ours.
    system.connect()  # Or each thread that comes first would connect.
    return system


def _web_client(server: str, options: dict[str, Any]) -> AbstractFileSystem:
    import aiohttp

    timeout = aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
    options = {"encoded": True, "simple_links": False, **options, "skip_instance_cache": True}
    options["client_kwargs"] = {"timeout": timeout, **(options.get("client_kwargs") or {})}
    return fsspec.url_to_fs(server, **options)[0]


def _within(seconds: float, work: Callable[[], Result]) -> Result:
    """A call cannot be interrupted, so one that takes too long is left to its own thread."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="datamodules-request", daemon=True).start()
    return outcome.result(seconds)


def _explained(error: BaseException, url: str, action: str, access: Access) -> DataError:
    origin = error.__cause__
    # For a web server, fsspec reports every failure to get an answer as a missing file.
    is_from_web = type(origin).__module__.startswith("aiohttp") or isinstance(origin, TimeoutError)
    if origin and is_from_web and isinstance(error, FileNotFoundError):
        error = origin
    status, number = getattr(error, "status", None), getattr(error, "errno", None)
    cause = f"HTTP {status}" if isinstance(status, int) else str(error) or type(error).__name__
    cause = access.hide(cause).rstrip(".")

    if "bucket does not exist" in cause:
        return SourceError(f"{url} cannot be {action}: its bucket does not exist.")
    if isinstance(error, FileNotFoundError) or status == 404:
        return MissingFileError(f"{url} is missing.")
    if number in (errno.ENOSPC, errno.EDQUOT):
        return SourceError(f"{url} cannot be {action}, since the disk of the cache is full.")
    if (
        isinstance(error, PermissionError | NotImplementedError)
        or status in (401, 403, 405, 501)
        or number == errno.EROFS
        or "Credential" in type(error).__name__
    ):
        return RefusedError(
            f"Access to {url} was refused ({cause}). Check the credentials, which storage_options "
            "can give."
        )
    if isinstance(status, int):
        may_pass = status >= 500 or status in (408, 429)
    else:
        may_pass = not isinstance(error, _LASTING_ERRORS) and number != errno.EINVAL
    if may_pass:
        return UnreachableError(
            f"{url} cannot be reached ({cause}). Check the address and the connection, and start "
            "again."
        )
    return SourceError(f"{url} cannot be {action} ({cause}). Check it and storage_options.")
