"""Compiled programs on disk."""

import os
import sys
import zlib

import pytest

from gril_jax._compiling import _xla
from tests.support import script

SCRIPT = """
import jax, gril_jax as gril
before, compiled, plain = dict(jax.config.values), [], jax.stages.Lowered.compile
jax.stages.Lowered.compile = lambda x: compiled.append(x.in_avals != ((), {})) or plain(x)
made, discount = gril.envs.bandits([[0.6, 0.4], [0.4, 0.6]]), gril.discounts.Geometric(0.9)
result = gril.simulate(made, gril.agents.Thompson(), discount=discount, steps=200, runs=8)
assert jax.config.values == before
print(sum(compiled), float(result["total_reward"].sum()))
"""


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the folder is found by XDG's rule")


def run(home):
    """How many programs the script compiled, and its total."""
    said = script(SCRIPT, XDG_CACHE_HOME=str(home), JAX_ENABLE_COMPILATION_CACHE="true")
    return tuple(map(float, said.split()))


@on_linux
def test_a_second_script_compiles_only_what_was_damaged(tmp_path):
    compiled, total = run(tmp_path)
    short, lost, strange, *others = files = sorted(tmp_path.rglob("*.program"))
    assert others
    assert compiled == len(files)
    short.write_bytes(short.read_bytes()[:200])
    lost.unlink()
    strange.write_bytes(zlib.compress(b"cno_such_module\nname\n."))
    assert run(tmp_path) == (3, total)
    assert min(file.stat().st_size for file in files) > 200


@on_linux
def test_what_others_could_have_written_is_not_unpickled(tmp_path):
    first, folder, mark = run(tmp_path), tmp_path / "gril_jax", tmp_path / "unpickled"
    for file in folder.iterdir():
        file.write_bytes(zlib.compress(b"cos\nmkdir\n(V%s\ntR." % bytes(mark)))
    folder.chmod(0o777)
    assert run(tmp_path) == first
    folder.chmod(0o700)
    for file in folder.iterdir():
        file.chmod(0o666)
    assert run(tmp_path) == first
    assert not mark.exists()


def test_the_files_used_the_longest_ago_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(_xla, "_MOST_CACHED_BYTES", 25)
    for used, name in enumerate(["notes.txt", "b.program", "c.program", "a.program"]):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (used, used))
    _xla._make_room(tmp_path)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["a.program", "c.program", "notes.txt"]
