import os
import subprocess
import sys
import time

import pytest

from pmlang.files import replacing, write_atomically


def test_what_a_killed_writer_leaves_is_cleared_by_the_next_write(tmp_path):
    (path := tmp_path / "out").write_text("old")
    (tmp_path / ".notes.partial").write_text("the user's")
    script = "import os\nfrom pmlang.files import replacing\n"
    script += f"with replacing({str(path)!r}) as stream: stream.write(bytes(99999)); os._exit(9)"
    subprocess.run([sys.executable, "-c", script])
    assert len(os.listdir(tmp_path)) == 3 and path.read_text() == "old"
    if sys.platform == "win32":
        time.sleep(2.5)  # there a fresh draft is spared
    write_atomically(tmp_path / "other", "new")
    assert sorted(os.listdir(tmp_path)) == [".notes.partial", "other", "out"]


def test_a_write_under_way_is_left_alone(tmp_path):
    with replacing(tmp_path / "out") as stream:
        stream.write(b"slow")
        write_atomically(tmp_path / "out", "quick")
    assert os.listdir(tmp_path) == ["out"] and (tmp_path / "out").read_text() == "slow"


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX's permissions")
def test_a_file_keeps_its_permissions_and_its_links(tmp_path):
    (path := tmp_path / "out").touch()
    path.chmod(0o660)
    (tmp_path / "link").symlink_to(path)
    write_atomically(tmp_path / "link", "new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o660)


def test_a_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    (path := tmp_path / "out").write_text("old")
    path.chmod(0o444)
    monkeypatch.setattr(
        os, "access", lambda path, mode: bool(os.stat(path).st_mode & 0o200)
    )  # root may write all
    with pytest.raises(PermissionError):
        write_atomically(path, "new")
    assert path.read_text() == "old"
