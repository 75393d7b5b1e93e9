"""What the benchmarks share."""

import json
import os
import platform
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import psutil
import xarray as xr

from gril_jax._compiling._devices import describe, devices

CORES = len(psutil.Process().cpu_affinity())


def machine() -> dict[str, object]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((x.split(": ")[1] for x in lines if x.startswith("model name")), platform.machine())
    versions = {package: version(package) for package in ("jax", "numpy")}
    device = describe(devices())
    return {
        "cpu": name,
        "cores": CORES,
        "device": device,
        "python": platform.python_version(),
    } | versions


def seconds(result: xr.Dataset, of: str = "run") -> float:
    """Of planning and running, or of "compile"."""
    return float(json.loads(result.attrs["details"])[f"{of}_seconds"])


def rate(result: xr.Dataset) -> float:
    """Steps a second."""
    runs = result.sizes["agent"] * result.sizes["truth"] * result.sizes["run"]
    return runs * int(result["t"][-1]) / seconds(result)


def gril_command(*arguments: object) -> tuple[float, float]:
    """The peak gigabytes and the seconds of one `gril` command."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "gril_jax", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        sys.exit(f"gril {arguments[0]} failed")
    return usage.ru_maxrss * 1024 / 1e9, time.perf_counter() - began


def run_example(name: str, out: object, *changes: str) -> tuple[float, float]:
    settings = [word for change in changes for word in ("--set", change)]
    return gril_command("run", "--example", name, "--quiet", "--out", out, *settings)
