import os
import subprocess
import sys

import pytest

from gril_jax._base import _files

KILLED = """
import os, pathlib, signal
from gril_jax._base._files import atomic
with atomic(pathlib.Path("figure.pdf")) as file:
    file.write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_kill_leaves_the_old_file_and_no_other(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_RDWR))
    except (AttributeError, OSError):
        pytest.skip("this file system has no nameless files")
    (tmp_path / "figure.pdf").write_text("old")
    assert subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path).returncode == -9
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("platform", [sys.platform, "darwin"])
def test_a_write_clears_what_a_kill_left(tmp_path, monkeypatch, platform):
    monkeypatch.setattr(sys, "platform", platform)
    (tmp_path / ".a.txt.partial").write_text("half")
    with _files.atomic(tmp_path / "a.txt") as file:
        file.write_text("whole")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a.txt": "whole"}
