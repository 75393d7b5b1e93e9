import pytest

from gril_jax import InputError
from gril_jax._support import _limits

LAYOUTS = {
    "0::/job/step": ("job", "memory.max", "memory.current", "inactive_file"),
    "4:memory:/job/step": (
        "memory/job",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}


@pytest.mark.parametrize("line", LAYOUTS)
def test_a_control_groups_limit_counts(tmp_path, monkeypatch, line):
    """The job has 900 MB, and uses 700 MB, of which 100 MB is cache. Its step has no limit."""
    group, limit, used, cache = LAYOUTS[line]
    files = {"proc/self/cgroup": f"3:cpu:/other\n{line}\n"}
    for place, most in ((group, 9 * 10**8), (f"{group}/step", "max")):
        texts = {limit: most, used: 7 * 10**8, "memory.stat": f"anon 5\n{cache} {10**8}"}
        files |= {f"sys/fs/cgroup/{place}/{name}": f"{text}\n" for name, text in texts.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    room = _limits._room_in_cgroups
    monkeypatch.setattr(_limits, "_room_in_cgroups", lambda _: room(tmp_path))
    _limits.check_memory("it", 2.9e8, "")
    with pytest.raises(InputError, match=r"300\.0 MB is free"):
        _limits.check_memory("it", 3.1e8, "")
