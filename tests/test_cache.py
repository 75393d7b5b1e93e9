"""Compiled programs on disk."""

import os
import subprocess
import sys

import pytest

from gril_jax._core import _cache

SCRIPT = """
import jax, gril_jax as gril
before, compiled, plain = dict(jax.config.values), [], jax.stages.Lowered.compile
jax.stages.Lowered.compile = lambda x: compiled.append(x.in_avals != ((), {})) or plain(x)
made, discount = gril.envs.bandits([[0.6, 0.4], [0.4, 0.6]]), gril.discounts.Geometric(0.9)
result = gril.simulate(made, gril.agents.Thompson(), discount=discount, steps=200, runs=8)
assert jax.config.values == before
print(sum(compiled), float(result["total_reward"].sum()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cache folder is found by XDG's rule")
def test_a_second_script_compiles_only_what_was_damaged(tmp_path):
    def run():
        env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_ENABLE_COMPILATION_CACHE": "true"}
        command = [sys.executable, "-c", SCRIPT]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return tuple(map(float, done.stdout.split()))

    compiled, total = run()
    short, lost, *others = files = sorted(tmp_path.rglob("*.program"))
    assert others
    assert compiled == len(files)
    short.write_bytes(short.read_bytes()[:200])
    lost.unlink()
    assert run() == (2, total)
    assert min(file.stat().st_size for file in files) > 200


def test_the_files_used_the_longest_ago_make_room(tmp_path, monkeypatch):
    monkeypatch.setattr(_cache, "_MOST_BYTES", 25)
    for used, name in enumerate(["notes.txt", "b.program", "c.program", "a.program"]):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (used, used))
    _cache._with_room(tmp_path)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["a.program", "c.program", "notes.txt"]
