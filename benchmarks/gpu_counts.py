"""Compile each workload for an H100, with no GPU, and count what a step would cost there.

It prints counts, not times, and exits with 1 if one is over its target. It needs the CUDA toolkit,
and installs JAX's CUDA plugin (400 MB) into the user's cache folder.
"""

import argparse
import math
import os
import shutil
import subprocess
import sys
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import platformdirs

PLUGIN = platformdirs.user_cache_path("gril_jax_cuda") / version("jaxlib")
RUNS = (4096, 262_144)
DRAWS = 100  # that are counted for an agent whose history decides when it draws
SWEEPS = 100  # that are counted for each of ucrl2's plans
# The most launches and waits in a step. After the first two, half of the launches of a plain
# loop: 3 on MDPs, 6 on machines, 17 on POMDPs, 10 and 9 with conjugate priors, and 21 with a draw
# at every step.
TARGETS = {
    "thompson": (1 / 8, 1 / 32),
    "informed": (1 / 8, 1 / 32),
    "gridworld": (1.5, 1 / 4),
    "every_step": (10.5, 1 / 4),
    "machines": (3, 1 / 4),
    "pomdps": (8.5, 1 / 4),
    "beta_thompson": (5, 1 / 4),
    "psrl": (4.5, 1 / 3),
    **dict.fromkeys(("gaussian", "linear", "linear_fresh", "parametric"), (math.inf, 1 / 4)),
    **dict.fromkeys(("doubling", "boss", "ucrl2"), (math.inf, 1 / 4)),
}
H100 = {  # NVIDIA's figures for the card with 80 GB
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}


def described_h100():
    """Call it before JAX is imported."""
    if not (assembler := shutil.which("ptxas")):
        sys.exit("it needs the CUDA toolkit, and there is no ptxas on the PATH")
    if not PLUGIN.exists():
        packages = [f"jax-cuda13-{part}=={version('jaxlib')}" for part in ("pjrt", "plugin")]
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", PLUGIN]
        subprocess.run([*pip, *packages], check=True)
    toolkit = os.environ.get("CUDA_HOME", Path(assembler).resolve().parents[1])
    sys.path.append(str(PLUGIN))
    os.environ["JAX_PLATFORMS"], os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "cpu", "1"
    os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 --xla_gpu_cuda_data_dir={toolkit}"
    from jax.experimental import topologies

    figures = " ".join(f"{name}: {value}" for name, value in H100.items())
    config = (
        f'gpu_device_info {{ {figures} }} platform_name: "CUDA" dnn_version_info {{ major: 9 }}'
    )
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology="1x1x1"
    ).devices[0]


def count(job, runs: int, device, wanted: str) -> dict:
    import jax
    import programs

    from gril_jax._core._records import windows
    from gril_jax._engine import _driver
    from gril_jax._engine._choice import choose
    from gril_jax._engine._driver import layout
    from gril_jax._study._experiment import assign

    with jax.enable_x64(True):
        study = job.study(runs=runs)
        origins = (x.ravel() for x in assign(study.experiment, range(min(runs, 4096))))
        study.shard_runs = 4096  # a family's truths are drawn for so many runs
        (given,) = study.setups_for(*origins)[0].values()
        name, kernel, setup = choose(given, "gpu", runs, wanted)
        functions = _driver.compiled(kernel, (device,), False)
        first = windows(setup, 1)[0]
        compiled = functions.program("advance", first, layout(setup), (1, runs)).lowered.compile()
    launches, waits = programs.cost(compiled.as_text(), turns(kernel, setup.actor, job.steps))
    return {
        "runs": runs,
        "kernel": name,
        "launches": launches / job.steps,
        "waits": waits / job.steps,
        "bytes_a_run": _driver.bytes_of(compiled) // runs,
    }


def turns(kernel, actor, steps: int) -> Counter:
    """How often each loop of unknown length turns, by the name of its scope, in one long call."""
    import numpy as np

    from gril_jax._engine._loops import Lockstep
    from gril_jax.agents._schedules import epochs_of

    pace, starts = actor.pace(), [1]
    if pace.lengths is None:
        starts = np.linspace(1, steps, DRAWS, endpoint=False).astype(int)
    elif not isinstance(kernel, Lockstep) and (epochs := epochs_of(actor.schedule)):
        starts = np.unique(epochs.evaluate(np.arange(1, steps + 1)).start)
    lengths = np.diff(starts, append=steps + 1)
    found = Counter(epochs=len(lengths), steps=steps)
    found["stages"] = 4 * len(lengths)  # of particles; late draws take one, and the first few more
    found["sweeps"] = SWEEPS * len(lengths)
    if turn := getattr(kernel, "turn", None):
        found[f"turns_of_{turn}"] = np.ceil(lengths / turn).sum()
    if pace.period:
        found["stretches"] = np.ceil(lengths / pace.period).sum()
    for size in getattr(kernel, "sizes", ()):
        whole, lengths = np.divmod(lengths, size)
        found[f"steps_by_{size}"] = whole.sum()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(TARGETS))
    parser.add_argument("--kernel", default="auto")
    options, device = parser.parse_args(), described_h100()
    from workloads import continuous, workloads

    import gril_jax as gril

    jobs, over = workloads() | continuous(), []
    rivers = jobs["mdps"]._replace(discount=gril.discounts.Geometric(0.99), steps=200_000)
    jobs |= {"thompson": rivers, "informed": rivers._replace(agent=gril.agents.Informed())}
    by_history = {
        "doubling": gril.agents.Thompson(schedule="doubling"),
        "boss": gril.agents.Boss(),
        "ucrl2": gril.agents.Ucrl2(),
    }
    jobs |= {name: rivers._replace(agent=agent) for name, agent in by_history.items()}
    print("workload          runs kernel       launches  waits  bytes a run")
    for name in options.workloads or TARGETS:
        for runs in RUNS:
            _, kernel, launches, waits, size = count(
                jobs[name], runs, device, options.kernel
            ).values()
            print(
                f"{name:14} {runs:7} {kernel:12} {launches:8.3f} {waits:6.3f} {size:12,}",
                flush=True,
            )
            if launches > TARGETS[name][0] or waits > TARGETS[name][1]:
                over.append(f"{name} at {runs:,} runs")
    if over:
        sys.exit(f"over the target: {', '.join(over)}")


if __name__ == "__main__":
    main()
