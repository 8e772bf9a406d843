"""Real processes, killed for real."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import distributed
import loky
import psutil
import pytest

import pmlang as pm

VARY = {"ARRAY_N": [4, 8, 16], "IBUF_DEPTH": [1, 512], "OBUF_DEPTH": [128, 256]}


@pytest.fixture(scope="module")
def expected():
    return pm.explore(pm.models.lenet(), VARY, jobs=1).rows


@pytest.fixture
def interruptible():
    """A shell's background job starts with Ctrl-C ignored, and so would its children."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_killed_sweep_leaves_no_worker_and_resumes(expected, tmp_path):
    # The script has no __main__ guard, as a user's may not.
    (script := tmp_path / "sweep.py").write_text(
        "import time, pmlang as pm\n"
        f"pm.explore(pm.models.lenet(), {VARY}, output='out.csv', jobs=2,"
        " progress=lambda done, total: time.sleep(300 * done))"
    )
    with psutil.Popen([sys.executable, script], cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until((tmp_path / "out.csv").exists)
            children = process.children(recursive=True)
        finally:
            process.kill()

    def has_ended(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(children) >= 2
    wait_until(lambda: all(map(has_ended, children)))
    found = pm.explore(pm.models.lenet(), VARY, output=tmp_path / "out.csv", jobs=1)
    assert (found.resumed, found.rows) == (1, expected)


def test_an_interrupt_while_the_workers_start_ends_the_sweep_quietly(interruptible):
    script = f"import pmlang as pm\ntry: pm.explore(pm.models.lenet(), {VARY}, jobs=2)\n"
    script += "except KeyboardInterrupt: print('stopped')"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with psutil.Popen([sys.executable, "-c", script], text=True, start_new_session=True, **pipes) as process:
        try:
            wait_until(lambda: sum("popen_loky" in str(each.cmdline()) for each in process.children()) == 2)
            os.killpg(process.pid, signal.SIGINT)
            assert process.communicate(timeout=60)[0] == "stopped\n"
        finally:
            if process.poll() is None:
                process.kill()


def test_an_interrupt_in_the_midst_of_launching_workers_is_not_lost(interruptible, monkeypatch):
    launch = loky.ProcessPoolExecutor

    def interrupted(*arguments, **settings):
        os.kill(os.getpid(), signal.SIGINT)
        return launch(*arguments, **settings)

    monkeypatch.setattr(loky, "ProcessPoolExecutor", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pm.explore(pm.models.lenet(), VARY, jobs=2)
    assert not [child for child in psutil.Process().children() if "popen_loky" in str(child.cmdline())]


def test_a_worker_that_is_killed_gives_a_message_and_loses_nothing(tmp_path):
    before = set(psutil.Process().children())

    def kill_one(done, total):
        if done == 1:
            started = set(psutil.Process().children()) - before
            next(each for each in started if "popen_loky" in " ".join(each.cmdline())).kill()

    vary = VARY | {"WBUF_DEPTH": range(100, 140)}
    with pytest.raises(pm.DeviceError, match="run the sweep again"):
        pm.explore(pm.models.lenet(), vary, output=tmp_path / "out.csv", jobs=2, progress=kill_one)
    assert len((tmp_path / "out.csv").read_text().splitlines()) >= 2


def test_a_cluster_finishes_when_a_worker_is_killed_midway(expected, tmp_path):
    with ExitStack() as stack:
        cluster = distributed.LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0")
        address = stack.enter_context(cluster).scheduler_address
        command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--host", "127.0.0.1"]
        command += ["--no-nanny", "--no-dashboard", "--nthreads", "2", "--local-directory", tmp_path]
        workers = [stack.enter_context(subprocess.Popen([*command, "--name", name])) for name in "01"]
        for worker in workers:
            stack.callback(worker.kill)
        wait_until(lambda: len(cluster.scheduler.workers) == 2)

        def kill_the_busiest(done, total):
            if done == 3:
                busiest = max(list(cluster.scheduler.workers.values()), key=lambda each: len(each.processing))
                workers[int(busiest.name)].kill()

        found = pm.explore(pm.models.lenet(), VARY, scheduler=address, progress=kill_the_busiest)
        wait_until(lambda: len(cluster.scheduler.workers) == 1)
    assert found.rows == expected


def test_a_scheduler_that_is_not_listening_gives_a_message(monkeypatch):
    monkeypatch.setattr("pmlang.api.explore.workers._CONNECT_SECONDS", 0.2)
    with socket.socket() as reserved, pytest.raises(pm.DeviceError, match="can't reach a Dask scheduler"):
        reserved.bind(("127.0.0.1", 0))
        pm.explore(pm.models.lenet(), VARY, scheduler=f"tcp://127.0.0.1:{reserved.getsockname()[1]}")
