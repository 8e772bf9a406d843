import io
import sys
import time

import pytest

from pmlang import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BEFORE_SHOWING", 0)
    monkeypatch.setenv("TERM", "xterm")


def wait_for(text, screen):
    deadline = time.monotonic() + 30
    while text not in screen.getvalue() and time.monotonic() < deadline:
        time.sleep(0.01)


def test_only_the_outermost_step_shows(monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    with progress.working("Outer [red]"), progress.working("Inner"), progress.counting("Counted") as report:
        report(1, 2)
        wait_for("Outer", screen)
    assert "Outer [red]" in screen.getvalue()
    assert "Inner" not in screen.getvalue() and "Counted" not in screen.getvalue()


def test_a_quick_step_shows_nothing(monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BEFORE_SHOWING", 60)
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    with progress.working("Quick"):
        pass
    assert screen.getvalue() == ""


def test_prints_under_a_bar_still_reach_a_redirected_output(monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    monkeypatch.setattr(sys, "stdout", log := io.StringIO())
    with progress.counting("Training") as report:
        report(3, 7, "Epoch 1")
        print("accuracy")
    assert log.getvalue() == "accuracy\n"
    assert "Epoch 1" in screen.getvalue() and "3/7" in screen.getvalue()


def test_a_file_is_shown_nothing(capsys):
    with progress.counting("Counting") as report:
        report(1, 2)
    assert capsys.readouterr().err == ""
