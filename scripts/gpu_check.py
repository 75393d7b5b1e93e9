"""On a GPU: time whole commands and the textbook baseline, then check and time each workload.

It runs from a clone, writes its figures as it goes, and stops after nine minutes. With `--device
cpu` it does the same at small sizes with the GPU's forms of the primitives, which tries it out.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "benchmarks")]
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the commands need memory too

import common  # noqa: E402
import jax  # noqa: E402
import numpy as np  # noqa: E402
import textbook  # noqa: E402
from workloads import baselines, continuous, workloads  # noqa: E402

from gril_jax._base._settings import own_settings  # noqa: E402
from gril_jax._compiling._devices import on_device, traced_for  # noqa: E402
from gril_jax._engine._choice import Work  # noqa: E402
from gril_jax._engine._driver import Engine, compile_together  # noqa: E402
from gril_jax._study._experiment import assign  # noqa: E402

CHECKED_RUNS, CHECKED_STEPS = 512, 300
SECONDS_EACH = 0.5  # that a workload is timed for, at least
COMMAND_SECONDS = 45  # after which a command is stopped
LENGTHS = {
    "short": 1,
    "long": 10**9,
}  # the runs that a study is taken to have, so it unrolls or not
RIVERS = "--example river --set agents={thompson={}} --set discount.gamma=0.95"
ARMS = "--example ten_arms --set agents={beta_thompson={}}"
CONSTANTS = [k / 32 for k in range(1, 65)]
COMMANDS = {  # the arguments, the runs and the steps
    "the river example": ("--example river", 4096, 10_000),
    "long rivers": (RIVERS, 65_536, 10**6),
    "beta_thompson": (ARMS, 65_536, 50_000),
    "a million rivers": (RIVERS, 10**6, 1000),
    "ten million, 4,096 kept": (f"{RIVERS} --set keep_runs=4096", 10**7, 1000),
    "64 stacked points": (
        "--example ten_arms --no-plot --set agents={ucb1={}} "
        + "--set sweep.agents.ucb1.constant="
        + json.dumps(CONSTANTS, separators=(",", ":")),
        1024,
        5000,
    ),
}


def commands(device: str, shrink: int) -> Iterator[dict]:
    """Each from Enter to its end, with nothing cached."""
    env = os.environ | {"PYTHONPATH": str(ROOT), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    for name, (arguments, runs, steps) in COMMANDS.items():
        row = {"command": name, "runs": runs // shrink, "steps": steps // shrink}
        sizes = [f"--set={key}={row[key]}" for key in ("runs", "steps")]
        with tempfile.TemporaryDirectory() as out:
            run = ["run", *arguments.split(), *sizes, "--device", device, "--quiet", "--out", out]
            began = time.perf_counter()
            try:
                command = [sys.executable, "-m", "gril_jax", *run]
                done = subprocess.run(
                    command, env=env, capture_output=True, timeout=COMMAND_SECONDS
                )
                row |= {"error": done.stderr.decode()[-500:]} if done.returncode else {}
            except subprocess.TimeoutExpired:
                row["error"] = f"it was stopped after {COMMAND_SECONDS} s"
            yield row | {"seconds": round(time.perf_counter() - began, 1)}


class Trial:
    """One workload, as part of a study of some `length`. Making one compiles it."""

    def __init__(self, study, runs: int, length: str, device: str, kernel: str = "auto") -> None:
        self.device, self.forms = device, "cpu" if kernel == "reference" else "gpu"
        streams, members = (x.ravel() for x in assign(study.experiment, range(runs)))
        work, began = Work(runs, study.last, 1, LENGTHS[length], kernel), time.perf_counter()
        with self.settings():
            setups, truths = study.setups_for(streams, members)
            self.engine, self.origins = Engine.of(*setups.values(), "a", work), (streams, truths)
            compile_together([self.engine])
        self.last, self.compile_seconds = study.last, time.perf_counter() - began

    def settings(self) -> ExitStack:
        stack = ExitStack()
        for setting in own_settings(), on_device(self.device), traced_for(self.forms):
            stack.enter_context(setting)
        return stack

    def run(self, seconds: float) -> tuple[np.ndarray, float]:
        """Some runs' total rewards early on, and the steps a second after that."""
        with self.settings():
            state = self.engine.advance(self.engine.start(*self.origins), CHECKED_STEPS + 1)
            totals = self.engine.read(state)()["total_reward"][:CHECKED_RUNS]
            began = time.perf_counter()
            state = self.engine.advance(
                state, self.last + 1, lambda _: time.perf_counter() > began + seconds
            )
        return totals, (state.t - CHECKED_STEPS - 1) * state.runs / (time.perf_counter() - began)


def kernels(jobs: dict, sizes: list[int], device: str) -> Iterator[dict]:
    """Each workload against the reference kernel on the CPU. Nothing compiles during a timing."""

    def planned(name: str):
        study = jobs[name].study(steps=jobs[name].steps + CHECKED_STEPS)
        study.plan_ahead()
        return study, Trial(study, CHECKED_RUNS, "short", "cpu", "reference").run(0)[0]

    def compiled(case: tuple[str, int, str]) -> Trial | Exception:
        try:
            return Trial(studies[case[0]][0], *case[1:], device)
        except Exception as error:  # one workload's fault must not hide the others' figures
            return error

    cases = [(name, runs, length) for runs in sizes for length in LENGTHS for name in jobs]
    with ThreadPoolExecutor(common.CORES) as threads:
        studies = dict(zip(jobs, threads.map(planned, jobs), strict=True))
        for first in range(0, len(cases), common.CORES):
            some = cases[first : first + common.CORES]
            for case, trial in zip(some, list(threads.map(compiled, some)), strict=True):
                row = dict(zip(("workload", "runs", "study"), case, strict=True))
                if isinstance(trial, Exception):
                    yield row | {"error": repr(trial)[:500]}
                    continue
                totals, rate = trial.run(SECONDS_EACH)
                same = np.mean(np.isclose(totals, studies[case[0]][1], rtol=1e-9, atol=1e-9))
                row |= {"kernel": trial.engine.name, "share_the_same": float(same)}
                row |= {
                    "M_steps_per_s": round(rate / 1e6, 2),
                    "compile_s": round(trial.compile_seconds, 1),
                }
                # Rounding may flip a rare draw.
                yield row | ({"error": "its runs are not the reference's"} if same < 0.95 else {})


def main() -> None:
    jobs = workloads() | continuous() | {"q_learning": baselines()["q_learning"]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    parts = ["commands", "textbook", *jobs]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--minutes", type=float, default=9, help="after which it stops")
    parser.add_argument(
        "--out", type=Path, default=Path(os.environ.get("OUT", "results"), "gpu.json")
    )
    options = parser.parse_args()
    if options.device == "gpu" and jax.default_backend() != "gpu":
        sys.exit(f"JAX runs on the {jax.default_backend()}, not on a gpu")
    sizes, shrink = ([262_144, 4096], 1) if options.device == "gpu" else ([CHECKED_RUNS], 64)
    warnings.simplefilter("ignore")  # notices are for those who want the regret
    options.out.parent.mkdir(parents=True, exist_ok=True)
    report = {"machine": common.machine(), "rows": []}

    def stop() -> None:
        print("Out of time; choose the rest with --only, or allow more --minutes", flush=True)
        os._exit(2)  # since a thread that is compiling cannot be stopped

    watch = threading.Timer(60 * options.minutes, stop)
    watch.daemon = True
    watch.start()
    stages = [
        commands(options.device, shrink) if "commands" in options.only else [],
        (textbook.measured(x, sizes[0]) for x in textbook.STEPS if "textbook" in options.only),
        kernels({k: x for k, x in jobs.items() if k in options.only}, sizes, options.device),
    ]
    for row in (row for stage in stages for row in stage):
        print(*row.values(), flush=True)
        report["rows"].append(row)
        options.out.write_text(json.dumps(report, indent=1), encoding="utf-8")
    if wrong := [x.get("workload") or x["command"] for x in report["rows"] if "error" in x]:
        sys.exit(f"failed: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
