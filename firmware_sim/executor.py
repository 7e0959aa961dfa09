"""Where a simulation's devices do their work: on this machine's cores, or on a Dask cluster."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..edge_client.client_update import Declined, Piece, Worked, do
from ..federated.assets import Assets
from ..foundation import FedlingError
from ..foundation.user_code import run_user_file

T = TypeVar("T")

Elsewhere = Callable[[Piece, Assets], Worked | Declined]
CONNECTING_S = 10


@dataclass(frozen=True)
class Crew:
    """No result depends on it, since each piece of work has its own random numbers and sums ignore order."""

    threads: ThreadPoolExecutor | None = None
    elsewhere: Elsewhere | None = None

    def run(self, jobs: Sequence[Callable[[], T]]) -> Iterator[T]:
        """The results, in the jobs' order. The interpreter and numpy let go of Python's lock."""
        if self.threads is None or len(jobs) == 1:
            return (job() for job in jobs)
        return self.threads.map(lambda job: job(), jobs)


@contextlib.contextmanager
def crew(
    scheduler: str | None = None, own_files: Sequence[str] = (), cores: int | None = None
) -> Iterator[Crew]:
    with contextlib.ExitStack() as stack:
        elsewhere, cores = None, cores or len(os.sched_getaffinity(0))
        if scheduler:
            client = stack.enter_context(dask_client(scheduler))
            cores = 2 * sum(client.nthreads().values())  # threads that mostly wait

            elsewhere = functools.partial(_submit, client, tuple(own_files))

        threads = ThreadPoolExecutor(cores, "fedling-crew") if cores > 1 else None
        stack.callback(lambda: threads and threads.shutdown(cancel_futures=True))
        yield Crew(threads, elsewhere)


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


def _submit(client: Any, own_files: tuple[str, ...], piece: Piece, assets: Assets) -> Worked | Declined:
    # Wrapped, since Dask would take a dataclass apart in search of its own collections.
    return client.submit(functools.partial(_do_there, piece, assets.blobs, own_files), pure=False).result()


def _do_there(piece: Piece, blobs: tuple[bytes, ...], own_files: tuple[str, ...]) -> Worked | Declined:
    return do(piece, _opened(blobs, own_files))


@functools.lru_cache(maxsize=2)
def _opened(blobs: tuple[bytes, ...], own_files: tuple[str, ...]) -> Assets:
    for file in own_files:
        run_user_file(Path(file))
    return Assets(blobs)
