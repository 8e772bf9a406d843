import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pmlang as pm
from pmlang.backends.cpu.backend import CpuBackend
from pmlang.backends.cpu.runtime.memory import aligned_copy
from pmlang.backends.gpu.backend import GpuBackend
from pmlang.backends.gpu.capabilities import Capabilities
from pmlang.backends.planning import cache
from pmlang.backends.planning.plan import make_plan
from tests.formulas import CASES, make

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX's owners and permissions")


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("PMLANG_CACHE_DIR", str(tmp_path))
    return tmp_path


def sources(name="convolution-1-2-5-12-2-3"):
    program = pm.to_program(make(*CASES[name]).graph).program
    return [step.info.source for step in make_plan(program, GpuBackend(Capabilities())).steps]


def test_a_cached_plan_needs_no_rendering(monkeypatch):
    first = sources()
    monkeypatch.delattr(GpuBackend, "stages")
    assert sources() == first


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"fma", b"max")]
)
def test_a_damaged_entry_is_a_miss(folder, damage):
    first = sources()
    for path in folder.iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert sources() == first


@pytest.mark.parametrize("name", ["bool", "int8", "uint64", "float16", "bfloat16", "float64", "complex64"])
def test_an_entry_may_hold_any_element_type(name):
    values = np.ones(2, name)
    cache.write("name", (values, values[0], values.dtype))
    assert repr(cache.read("name")) == repr((values, values[0], values.dtype))


def test_an_entry_names_nothing_but_data():
    for value in (len, cache.folder, pm.Node):
        cache.write("name", value)
        assert cache.read("name") is None


def test_a_folder_that_cannot_be_written_is_no_error(folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("PMLANG_CACHE_DIR", str(folder / "file" / "cache"))
    assert sources()


@posix
@pytest.mark.parametrize("mode", [0o777, 0o770, 0o1777, None], ids=["all", "group", "sticky", "another's"])
def test_a_folder_that_others_can_write_is_not_used(folder, monkeypatch, mode):
    cache.write("old", 1)
    if mode is None:
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    else:
        folder.chmod(mode)
    with pytest.warns(UserWarning, match="nothing is cached"):
        cache.write("new", 2)
    assert cache.read("old") is None and os.listdir(folder) == ["old.entry"]


@posix
def test_an_entry_that_others_can_write_is_a_miss(folder):
    cache.write("name", 1)
    (folder / "name.entry").chmod(0o666)
    assert cache.read("name") is None
    cache.write("name", 2)
    assert cache.read("name") == 2


def test_an_entry_signed_with_another_users_key_is_a_miss(monkeypatch):
    cache.write("name", 1)
    assert cache.read("name") == 1
    monkeypatch.setattr(cache, "_secret", lambda: b"another")
    assert cache.read("name") is None


@posix
def test_the_default_folder_is_made_private_and_emptied_if_it_was_not(folder, monkeypatch):
    monkeypatch.delenv("PMLANG_CACHE_DIR")
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: folder / name)
    cache.write(key := cache.key(), 1)
    assert (cache.read(key), cache.folder().stat().st_mode & 0o777) == (1, 0o700)
    cache.folder().chmod(0o775)
    assert (cache.read(key), cache.folder().stat().st_mode & 0o777) == (None, 0o700)


def test_old_entries_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_TOTAL_BYTES", 3000)
    (folder / "notes.txt").write_bytes(bytes(5000))
    for number in range(9):
        cache.write(f"{number:064}", bytes(900))
    assert len(list(folder.glob("*.entry"))) == 3 and (folder / "notes.txt").exists()


def test_processes_write_the_same_code_at_once_whatever_their_hash_seed(folder):
    script = "from tests.backends.kernel.test_cache import *; print(sources('nearest-301-150-41'), sources())"

    def run(seed):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        return subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, check=True
        ).stdout

    with ThreadPoolExecutor() as pool:
        assert len(set(pool.map(run, ["1", "2"]))) == 1
    assert not list(folder.glob("*.partial"))


def test_programs_that_differ_in_a_constant_have_different_digests():
    def digest(values):
        with pm.Node(name="shifted") as graph:
            pm.output("y").write(pm.input("x", shape=(2,)) + values)
        return cache.digest(pm.to_program(graph).program)

    assert digest(np.float32([1, 2])) == digest(np.float32([1, 2])) != digest(np.float32([1, 3]))


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_formula_that_moves_to_another_line_is_found_and_names_its_new_line(monkeypatch, target):
    text = """with pm.Node(name="lookup") as graph:
    table, ids, (i,) = pm.input("table", 4), pm.input("ids", 3), pm.indices(3)
    pm.output("y")[i] = table[ids[i]]"""
    for blank_lines in (0, 5):
        exec(compile("\n" * blank_lines + text, "model.py", "exec"), names := {"pm": pm})
        with pytest.raises(pm.SubscriptError, match=f"line {3 + blank_lines}"):
            pm.compile(names["graph"], target=target)(table=np.ones(4), ids=[0, 1, 9])
        monkeypatch.setattr(CpuBackend, "stages", None)
        monkeypatch.setattr(GpuBackend, "stages", None)


def test_a_programs_constants_are_not_stored_and_are_not_shared_with_the_user(folder, rng):
    x, written = rng.random((3, 300), np.float32), rng.random((2, 300, 400), np.float32)
    for _ in range(2):
        matrix, shift = aligned_copy(written[0]), aligned_copy(written[1, :3])
        with pm.Node(name="affine") as graph:
            pm.output("y").write(pm.input("x", shape=x.shape) @ matrix + shift)
        executable = pm.compile(graph, target="cpu")
        executable(x=x)
        matrix[...] = shift[...] = 0
        np.testing.assert_allclose(executable(x=x)["y"], x @ written[0] + written[1, :3], rtol=1e-5)
    assert sum(path.stat().st_size for path in folder.iterdir()) < written[0].nbytes / 2
