"""Measuring points in this process, on this machine's cores, or on a Dask cluster."""

from __future__ import annotations

import hashlib
import importlib.metadata
import logging
import multiprocessing.resource_tracker
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import loky.backend.resource_tracker

from pmlang import proto
from pmlang.api.explore.accelerators import TARGETS, Figures
from pmlang.backends.planning import cache
from pmlang.backends.settings import Settings
from pmlang.errors import DeviceError, PmlangError, UnsupportedError
from pmlang.lang.node import Node
from pmlang.lang.structure import canonical_text

Outcome = Figures | str  # or the reason why the design can't run the model
Outcomes = Generator[tuple[int, Outcome], None, None]  # each with its task's number, as they finish

_CONNECT_SECONDS = 10
_AGAIN = "run the sweep again to go on from the points that are saved"
_ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


class Model(NamedTuple):
    """A graph on its way to a worker. As an .srdfg file it needs none of the user's classes."""

    target: str
    contents: bytes | Path
    shapes: Settings
    digest: str  # of those, and of the compiler
    version: str

    @classmethod
    def of(cls, graph: Node, target: str, shapes: Settings) -> Model:
        with tempfile.TemporaryDirectory() as folder:
            proto.store(graph, path := Path(folder, "model.srdfg"))
            contents = path.read_bytes()
        sizes = canonical_text(sorted(shapes.items()))
        digest = cache.key(target, hashlib.sha256(contents).hexdigest(), sizes)
        return cls(target, contents, shapes, digest, importlib.metadata.version("pmlang"))

    def prepared(self) -> Any:
        if (version := importlib.metadata.version("pmlang")) != self.version:
            raise DeviceError(f"a worker has pmlang {version}, and this machine has {self.version}")
        with tempfile.TemporaryDirectory() as folder:
            return TARGETS[self.target].prepare(proto.load(self.file_in(folder)), self.shapes)

    def file_in(self, folder: str) -> Path:
        """Its file, which is written to `folder` if it has none yet."""
        if isinstance(self.contents, Path):
            return self.contents
        (path := Path(folder, f"{self.digest}.srdfg")).write_bytes(self.contents)
        return path


class Task(NamedTuple):
    model: int  # its position among the models
    settings: Settings
    shared: Settings  # the energy table, and an architecture with its mapper's options


def _measure(target: str, prepared: Any, task: Task) -> Outcome:
    try:
        return TARGETS[target].measure(prepared, task.settings, task.shared)
    except PmlangError as error:
        return error.message


def in_this_process(target: str, prepared: Sequence[Any], tasks: Sequence[Task]) -> Outcomes:
    for number, task in enumerate(tasks):
        yield number, _measure(target, prepared[task.model], task)


# A worker's own. It is given the tasks model by model, so it keeps the latest model alone.
_latest: dict[str, Any] = {}
_lock = threading.Lock()  # the threads of a Dask worker would share a prepared model


def _measure_in_worker(model: Model, task: Task) -> Outcome:
    with _lock:
        if model.digest not in _latest:
            _latest.clear()
            _latest[model.digest] = model.prepared()
        return _measure(model.target, _latest[model.digest], task)


def _start_worker(parent: int, folder: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us
    threading.Thread(target=_end_with, args=(parent, folder), daemon=True).start()


def _end_with(parent: int, folder: str) -> None:
    if sys.platform == "win32":  # where an orphan keeps its parent's number
        import _winapi

        with suppress(OSError):
            _winapi.WaitForSingleObject(
                _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent), _winapi.INFINITE
            )
    else:
        while os.getppid() == parent:
            time.sleep(0.5)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


@contextmanager
def _deferring_interrupts() -> Iterator[None]:
    """Ctrl-C takes effect when the block ends, so that it can't leave a worker half launched."""
    interrupts: list[int] = []

    def deliver() -> None:
        if interrupts:
            signal.raise_signal(signal.SIGINT)

    with ExitStack() as stack:
        stack.callback(deliver)
        handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is threading.main_thread() and handler is not None:
            stack.callback(signal.signal, signal.SIGINT, handler)
            signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
        if sys.platform != "win32":
            # Workers inherit the mask, for while they import. Starting a tracker would clear it.
            multiprocessing.resource_tracker.ensure_running()
            loky.backend.resource_tracker.ensure_running()
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


def _numbered(futures: Sequence[Any], finishing: Iterable[Any]) -> Outcomes:
    numbers = {future: number for number, future in enumerate(futures)}
    for future in finishing:
        yield numbers[future], future.result()


def core_count() -> int:
    """Those that this process may use, a container's quota included."""
    return loky.cpu_count()


def on_cores(models: Sequence[Model], tasks: Sequence[Task], jobs: int) -> Outcomes:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        stored = [model._replace(contents=model.file_in(folder)) for model in models]
        with _deferring_interrupts():
            pool = loky.ProcessPoolExecutor(
                jobs, initializer=_start_worker, initargs=(os.getpid(), folder), env=_ONE_THREAD
            )
            stack.callback(pool.shutdown, kill_workers=True)
            pool.submit(int)  # the first task launches the workers
        try:
            futures = [pool.submit(_measure_in_worker, stored[task.model], task) for task in tasks]
            yield from _numbered(futures, as_completed(futures))
        except BrokenExecutor:
            raise DeviceError(f"a worker was killed, perhaps for want of memory; {_AGAIN}") from None


def on_cluster(models: Sequence[Model], tasks: Sequence[Task], address: str) -> Outcomes:
    try:
        import dask
        import distributed
    except ImportError:
        raise UnsupportedError("a sweep on a cluster needs Dask: pip install distributed") from None
    with ExitStack() as stack:
        stack.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}))
        try:
            client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise DeviceError(f"can't reach a Dask scheduler at '{address}': {error}") from None
        stack.enter_context(client)
        if not client.nthreads():
            logging.getLogger("pmlang").warning("Waiting for a worker to join %s", address)
        # Scattered data dies with its worker. The scheduler can run a task again.
        held = [client.submit(Model, *model, key=f"model-{model.digest}") for model in models]
        futures = [
            client.submit(_measure_in_worker, held[task.model], task, pure=False, priority=-task.model)
            for task in tasks
        ]
        try:
            yield from _numbered(futures, distributed.as_completed(futures, loop=client.loop))
        except PmlangError:
            raise
        except Exception as error:  # such as a lost scheduler, or a machine without pmlang
            raise DeviceError(f"the cluster failed: {error}; {_AGAIN}") from None
