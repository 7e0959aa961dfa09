"""Where a simulation's devices do their work: on this machine's cores, or on a Dask cluster."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..edge_client.client_update import ClientTask, ClientUpdateFn, Declined, EncodedResult, client_update
from ..federated.assets import Assets
from ..foundation import FedlingError
from ..foundation.user_code import run_user_file

T = TypeVar("T")

CONNECTING_S = 10


@dataclass(frozen=True)
class Executor:
    """The threads, and any Dask cluster, on which simulated devices work.

    No result depends on it, since each job has its own random numbers and sums ignore order.
    """

    threads: ThreadPoolExecutor | None = None
    update_fn: ClientUpdateFn | None = None

    def run(self, jobs: Sequence[Callable[[], T]]) -> Iterator[T]:
        """The results, in the jobs' order. The interpreter and numpy let go of Python's lock."""
        if self.threads is None or len(jobs) == 1:
            return (job() for job in jobs)
        return self.threads.map(lambda job: job(), jobs)


@contextlib.contextmanager
def open_executor(
    scheduler: str | None = None, own_files: Sequence[str] = (), cores: int | None = None
) -> Iterator[Executor]:
    with contextlib.ExitStack() as stack:
        update_fn, cores = None, cores or len(os.sched_getaffinity(0))
        if scheduler:
            client = stack.enter_context(dask_client(scheduler))
            cores = 2 * sum(client.nthreads().values())  # threads that mostly wait
            update_fn = functools.partial(_submit, client, tuple(own_files))

        threads = ThreadPoolExecutor(cores, "fedling-executor") if cores > 1 else None
        stack.callback(lambda: threads and threads.shutdown(cancel_futures=True))
        yield Executor(threads, update_fn)


@contextlib.contextmanager
def dask_client(scheduler: str) -> Iterator[Any]:
    from distributed import Client

    try:
        client = Client(scheduler, timeout=CONNECTING_S, set_as_default=False)
    except (OSError, ValueError):
        raise FedlingError(f"Cannot reach a Dask scheduler at {scheduler}.") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=6 * CONNECTING_S)
        except TimeoutError:
            raise FedlingError(f"The Dask scheduler at {scheduler} has no workers.") from None
        yield client


def _submit(
    client: Any, own_files: tuple[str, ...], client_task: ClientTask, assets: Assets
) -> EncodedResult | Declined:
    # Wrapped, since Dask would take a dataclass apart in search of its own collections.
    return client.submit(
        functools.partial(_update_on_worker, client_task, assets.blobs, own_files), pure=False
    ).result()


def _update_on_worker(
    client_task: ClientTask, blobs: tuple[bytes, ...], own_files: tuple[str, ...]
) -> EncodedResult | Declined:
    return client_update(client_task, _opened(blobs, own_files))


@functools.lru_cache(maxsize=2)
def _opened(blobs: tuple[bytes, ...], own_files: tuple[str, ...]) -> Assets:
    for file in own_files:
        run_user_file(Path(file))
    return Assets(blobs)
