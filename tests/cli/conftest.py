import sys
from pathlib import Path

import numpy as np
import pytest

import pmlang as pm
from pmlang.cli import main
from tests.learners import regression

SCRIPT = """
import pmlang as pm

def make(shift=0):
    with pm.Node(name="double") as graph:
        x = pm.input("x", shape=pm.parameter("n"))
        i = pm.index(0, x.shape[0] - 1, name="i")
        pm.output("file")[i] = 2 * x[i + shift]
    return graph

def too_far():
    return make(1)

def broken():
    return 1 / 0

graph = make()
"""
X, W = np.array([1, 2, 3], np.float32), np.array([0.5, -1, 2], np.float32)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("model.py").write_text(SCRIPT)
    pm.pb_store(regression(), ".")
    np.save("x.npy", X)
    np.savez("both.npz", x=X, w=W)

    def run(line):
        with pytest.raises(SystemExit) as ended:
            main(line.split())
        return capsys.readouterr().out if ended.value.code == 0 else pytest.fail(str(ended.value.code))

    return run


@pytest.fixture
def refusal(cli):
    """The message of a command that must fail, and leave every file as it was."""

    def contents():
        files = (path for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {path: path.read_bytes() for path in files}

    def run(line):
        before = contents()
        with pytest.raises(SystemExit) as ended:
            main(line.split())
        assert isinstance(ended.value.code, str) and contents() == before
        return ended.value.code

    return run
