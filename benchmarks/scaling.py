"""How time and memory grow with each size, and how long a given precision takes."""

import math
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import common
import jax
from workloads import Job, workloads

import gril_jax as gril
from gril_jax._compiling._jit import timed
from gril_jax._study._execute import Pool, complete
from gril_jax.agents import Thompson

USUAL = {"runs": 4096, "steps": 10_000, "members": 256, "states": 6, "checkpoints": 50}
USUAL |= {"agents": 1, "horizon": 20}  # which is 1 / (1 − γ)


def _peak_gigabytes() -> float:
    """Of this process alone. `getrusage` would count its parent's peak too."""
    kilobytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return int(kilobytes) * 1024 / 1e9


def _measure(
    runs: int, steps: int, members: int, states: int, checkpoints: int, agents: int, horizon: int
) -> dict:
    warnings.simplefilter("ignore", UserWarning)  # notices about the study, which is only timed
    rivers, every = gril.envs.river_swim(members=members, states=states), steps // checkpoints
    job = workloads()["mdps"]._replace(
        environments=rivers,
        agent={f"a{i}": Thompson(epsilon={"scale": 0.5 - i / 100}) for i in range(agents)},
        discount=gril.discounts.Geometric(1 - 1 / horizon),
    )
    study = job.study(runs=runs, steps=steps, truth="prior", checkpoints=range(every, steps, every))
    with jax.enable_x64(True), timed() as comparator:
        _ = study.problem.optimum
    result = complete(study, Pool())
    return {
        "comparator_s": comparator.compiling + comparator.running,
        "compile_s": common.seconds(result, "compile"),
        "run_s": common.seconds(result),
        "peak_host_GB": _peak_gigabytes(),
    }


def sizes() -> list[dict]:
    """The usual sizes, then each ten times as large, each in a process of its own."""
    points = [USUAL, *(USUAL | {name: 10 * size} for name, size in USUAL.items())]
    fresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        return [point | pool.submit(_measure, **point).result() for point in points]


def precision(target: float = 0.15) -> list[dict]:
    """For each estimate of regret, a run of the size that a pilot says will reach `target`.

    The class is the `river` example's, with the truth from the prior. Compiling is not counted.
    """
    rivers, discount = gril.envs.river_swim(members=256), gril.discounts.Geometric(0.99)
    job, rows = Job(rivers, gril.agents.Thompson(), discount, 10_000, 32_768, "prior", ""), []
    for metric in ("expected_regret", "regret", "realised_regret"):
        runs = math.ceil(job.simulate(seed=1, metrics=[metric])[metric].var() / target**2)
        result = job.simulate(runs=runs, metrics=[metric])
        stderr = float(result[metric].std() / math.sqrt(runs))
        found = {"mean": float(result[metric].mean()), "stderr": stderr}
        rows.append({"metric": metric, "runs": runs, "run_s": common.seconds(result)} | found)
    return rows
