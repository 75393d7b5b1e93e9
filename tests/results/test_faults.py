"""Whatever happens to a folder, a finished result is whole or the fault is named."""

import json
import os
import resource
import subprocess
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import gril_jax as gril
from gril_jax._results._statistics._sample import Sample
from gril_jax._results._storage import _folder, _netcdf
from tests.support import command


def study(**changes):
    return gril.simulate(
        gril.envs.trap(), gril.agents.Random(), **{"steps": 9, "runs": 4} | changes
    )


def write(result, out, overwrite=False):
    with _folder.claim(out, result.attrs["digest"], overwrite=overwrite) as folder:
        folder.publish(
            lambda path: _netcdf.write_netcdf(result, path) or Sample(result), plots=False
        )


@pytest.mark.parametrize("fault", [KeyboardInterrupt, SystemExit])  # the second stands for a kill
def test_a_swap_can_stop_at_any_file(tmp_path, monkeypatch, fault):
    old, new, replace = study(), study(seed=1), Path.replace
    for stop in range(4):
        write(old, out := tmp_path / str(stop))
        moves = iter(range(9))

        def stopping(self, target, moves=moves, stop=stop):
            if next(moves) == stop:
                raise fault
            return replace(self, target)

        with monkeypatch.context() as patch, pytest.raises(fault):
            patch.setattr(Path, "replace", stopping)
            write(new, out, overwrite=True)
        kept = old if stop == 0 and fault is SystemExit else new
        with gril.load(out) as found:
            np.testing.assert_array_equal(found["regret"], kept["regret"])
        assert (out / "summary.csv").exists()
        with _folder.claim(out, new.attrs["digest"], overwrite=False):
            assert "seed = 1" in (out / "experiment.toml").read_text()


def test_no_damaged_sector_reaches_hdf5(tmp_path, monkeypatch):
    write(study(), tmp_path)
    file, sound = tmp_path / "result.nc", (tmp_path / "result.nc").read_bytes()
    monkeypatch.setattr(xr, "open_dataset", lambda *_, **__: pytest.fail("it was opened"))
    zeroed = [
        (sound[:start] + bytes(512) + sound[start + 512 :])[: len(sound)]
        for start in range(0, len(sound), 512)
    ]
    for damaged in {*zeroed, sound[:-100], sound[:10], b""} - {sound}:
        file.write_bytes(damaged)
        with pytest.raises(gril.InputError, match="damaged"):
            gril.load(tmp_path)


def test_other_programs_read_and_write_a_result(tmp_path):
    write(result := study(), tmp_path)
    with xr.open_dataset(tmp_path / "result.nc") as plain:
        plain.drop_encoding().to_netcdf(tmp_path / "copy.nc", engine="h5netcdf")
    with gril.load(tmp_path / "copy.nc") as found:
        np.testing.assert_array_equal(found["regret"], result["regret"])


@pytest.mark.parametrize("left", [b"", b'{"dig', b'{"digest": "12', bytes(50), b"\xff\xfe"])
def test_a_damaged_list_of_files(tmp_path, left):
    write(result := study(), tmp_path)
    (tmp_path / "gril.json").write_bytes(left)
    with pytest.raises(gril.InputError, match="another experiment"):
        write(study(seed=1), tmp_path)
    write(result, tmp_path)
    assert "result.nc" in json.loads((tmp_path / "gril.json").read_text())["files"]
    for name in ("gril.json", "result.nc"):
        (tmp_path / name).write_bytes(left)
    with pytest.raises(gril.InputError, match=r"a damaged gril\.json.*--overwrite"):
        write(result, tmp_path)
    write(result, tmp_path, overwrite=True)


def test_a_strangers_list_is_kept(tmp_path):
    (tmp_path / "gril.json").write_text("my notes")
    with pytest.raises(gril.InputError, match="not gril's"):
        write(study(), tmp_path, overwrite=True)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no such device")  # noqa: PTH110
def test_a_failed_write_reads_back_until_it_is_raised():
    full = Path("/dev/full")
    with pytest.raises(OSError, match="No space"), _netcdf.deferring_errors(full, "r+") as file:
        file.write(b"kept")
        file.readinto(found := bytearray(6))
    assert found == b"kept\0\0"


def test_a_full_disk_is_an_error_and_loses_nothing(tmp_path):
    def run(runs, **options):
        changes = ["--set", "steps=60", "--set", f"runs={runs}", "--no-plot", "--quiet"]
        arguments = command("run", "--example", "needle", "--out", tmp_path, *changes)
        return subprocess.run(arguments, capture_output=True, text=True, **options)

    assert run(300).returncode == 0
    size = (tmp_path / "result.nc").stat().st_size * 11 // 10
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))  # the command inherits it
    try:
        done = run(500)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (done.returncode, "File too large" in done.stderr) == (1, True), done.stderr
    assert "Traceback" not in done.stderr
    with gril.load(tmp_path) as kept:
        assert kept.sizes["run"] == 300
