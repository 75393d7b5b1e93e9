"""Check every kernel of a GPU against the CPU, and time it. This takes under eight minutes.

It uses the Python API alone, so it runs from a clone where JAX, chex, pandas and xarray are
installed. With `--device cpu` the same kernels run on a CPU, which tries this script out.
"""

import argparse
import json
import os
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "benchmarks")]

import common  # noqa: E402
import jax  # noqa: E402
import numpy as np  # noqa: E402
from workloads import Job, continuous, workloads  # noqa: E402

from gril_jax._engine._blocks import fetch  # noqa: E402
from gril_jax._engine._choice import choose, serving  # noqa: E402
from gril_jax._engine._driver import Engine, compile_together  # noqa: E402
from gril_jax._study._experiment import assign  # noqa: E402

CHECKED_RUNS, CHECKED_STEPS = 512, 300
SECONDS_EACH = 0.5  # that a kernel is timed for, at least


class Trial:
    """One workload under one kernel, for so many runs. Making one compiles it."""

    def __init__(self, study, kernel: str, runs: int, device) -> None:
        streams, members = (x.ravel() for x in assign(study.experiment, range(runs)))
        with jax.enable_x64(True), jax.default_device(device):
            setups, truths = study.setups_for(streams, members)
            (setup,), self.origins = setups.values(), (streams, truths)
            self.engine, self.device = Engine(setup, kernel, runs, kernel), device
            compile_together([self.engine])

    def run(self, last: int, seconds: float, late=lambda: False) -> tuple[np.ndarray, float] | None:
        """Some runs' total rewards early on, and the steps a second. None if it gets `late`."""
        with jax.enable_x64(True), jax.default_device(self.device):
            state = self.engine.start(*self.origins)
            state = self.engine.advance(state, CHECKED_STEPS + 1, lambda _: late())
            if state.t <= CHECKED_STEPS:
                return None
            totals = fetch(self.engine.read(state), CHECKED_RUNS)["total_reward"]
            began = time.perf_counter()
            state = self.engine.advance(
                state, last + 1, lambda _: time.perf_counter() > began + seconds
            )
        steps = (state.t - CHECKED_STEPS - 1) * state.runs
        return totals, steps / (time.perf_counter() - began)


def planned(job: Job):
    """The study, and the kernels that serve it on a GPU: first the one that it would get."""
    study = job.study(steps=job.steps + CHECKED_STEPS)
    study.plan_ahead()
    with jax.enable_x64(True):
        (setup,) = study.setups_for(*(x[0] for x in assign(study.experiment, [0])))[0].values()
        *_, specialised = choose(setup, "gpu", 4096)
        return study, [name for name, _ in serving(specialised, "gpu", 4096)]


def main() -> None:
    began, jobs = time.monotonic(), workloads() | continuous()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parser.add_argument("--only", nargs="+", choices=list(jobs), default=list(jobs))
    parser.add_argument(
        "--runs", nargs="+", type=int, help="by default 4096 262144, or 512 on a CPU"
    )
    parser.add_argument("--minutes", type=float, default=6, help="after which the rest is skipped")
    parser.add_argument(
        "--out", type=Path, default=Path(os.environ.get("OUT", "results"), "gpu.json")
    )
    options = parser.parse_args()
    if options.device == "gpu" and jax.default_backend() != "gpu":
        sys.exit(f"JAX runs on the {jax.default_backend()}, not on a gpu")
    options.runs = options.runs or ([4096, 262_144] if options.device == "gpu" else [CHECKED_RUNS])
    if min(options.runs) < CHECKED_RUNS:
        sys.exit(f"--runs must be at least {CHECKED_RUNS}")
    warnings.simplefilter("ignore")  # notices are for those who want the regret
    cpu, device = jax.devices("cpu")[0], jax.devices(options.device)[0]
    options.out.parent.mkdir(parents=True, exist_ok=True)
    report = {"machine": common.machine(), "rows": []}

    def late() -> bool:
        return time.monotonic() > began + 60 * options.minutes

    def compiled(name: str, kernel: str, runs: int, on) -> Trial | Exception | None:
        try:
            return None if late() else Trial(studies[name][0], kernel, runs, on)
        except Exception as error:  # one kernel's fault must not hide the others' figures
            return error

    with ThreadPoolExecutor(common.CORES) as threads:
        with_plans = threads.map(planned, (jobs[name] for name in options.only))
        studies = dict(zip(options.only, with_plans, strict=True))
        wanted = [
            (rank > 0, size, name, kernel, runs)
            for name, (_, kernels) in studies.items()
            for rank, kernel in enumerate(kernels)
            for size, runs in enumerate(options.runs)
        ]
        cases = [case[2:] for case in sorted(wanted, key=lambda case: case[:2])]
        plain = threads.map(lambda x: Trial(x[0], "reference", CHECKED_RUNS, cpu), studies.values())
        expected = {name: x.run(0, 0)[0] for name, x in zip(studies, plain, strict=True)}
        for first in range(0, len(cases), common.CORES):  # nothing compiles while one is timed
            some = cases[first : first + common.CORES]
            trials = list(threads.map(lambda case: compiled(*case, device), some))
            for (name, kernel, runs), trial in zip(some, trials, strict=True):
                row = {"workload": name, "kernel": kernel, "runs": runs}
                last = jobs[name].steps + CHECKED_STEPS
                if isinstance(trial, Exception):
                    row["error"] = repr(trial)[:500]
                elif trial is None or late() or not (found := trial.run(last, SECONDS_EACH, late)):
                    row["skipped"] = "out of time"
                else:
                    totals, rate = found
                    same = np.mean(np.isclose(totals, expected[name], rtol=1e-9, atol=1e-9))
                    row |= {"share_the_same": float(same), "M_steps_per_s": round(rate / 1e6, 2)}
                print(*row.values(), flush=True)
                report["rows"].append(row)
                options.out.write_text(json.dumps(report, indent=1), encoding="utf-8")
    # Rounding may flip a rare draw.
    if wrong := [x for x in report["rows"] if "error" in x or x.get("share_the_same", 1) < 0.95]:
        sys.exit("failed: " + ", ".join(f"{x['workload']} under {x['kernel']}" for x in wrong))
    if skipped := sum("skipped" in row for row in report["rows"]):
        print(f"{skipped} were not tried; choose them with --only, or allow more --minutes")


if __name__ == "__main__":
    main()
