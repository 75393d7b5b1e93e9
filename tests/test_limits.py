import pytest

from gril_jax import InputError
from gril_jax._base import _limits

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


@pytest.mark.parametrize(
    ("line", "files", "cores"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("3:cpu,cpuacct:/job", {"cpu/cpu.cfs_quota_us": 200, "cpu/cpu.cfs_period_us": 100}, 2),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 8),
    ],
)
def test_a_cpu_quota_counts(tmp_path, monkeypatch, line, files, cores):
    """It is the time allowed over the period, rounded up, on a machine of 8 cores."""
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    quotas = _limits._cpu_quotas
    monkeypatch.setattr(_limits, "_cpu_quotas", lambda _: quotas(tmp_path))
    monkeypatch.setattr(_limits, "core_ids", lambda: list(range(8)))
    assert _limits.cores() == cores
