"""From the manual's plain Algorithm 1 to the default kernel, one change at a time.

Thompson sampling on 256 rivers. Each rate is marginal: a long study less a short one, so that
neither compiling nor planning counts.
"""

import re
import time
import warnings
from functools import partial
from pathlib import Path

import common
import jax.numpy as jnp
import numpy as np
from workloads import workloads

PAGE = Path(__file__).parents[1] / "docs" / "algorithm.md"
JOB = workloads()["mdps"]._replace(runs=4096)


def plain_version() -> partial:
    form, names = JOB.environments.form, {}
    exec(re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[0], names)
    arrivals = np.eye(form.states)[form.next_state[0, 0]]
    moves = np.einsum("msab,sabt->msat", form.probs[:, 0], arrivals)
    tables = jnp.array(moves), jnp.array(form.reward[0, 0, ..., 0])
    return partial(names["thompson"], *tables, JOB.discount.gamma, JOB.truth, runs=JOB.runs)


def main() -> None:
    warnings.simplefilter("ignore")
    print(common.machine())
    plain = plain_version()
    versions = {"plain": lambda steps: plain(steps=steps)}
    for kernel in "reference", "epochs", "lookups", "packed":
        versions[kernel] = lambda steps, x=kernel: JOB.simulate(kernel=x, steps=steps)[
            "total_reward"
        ]
    for name, totals in versions.items():
        seconds = {}
        for steps in 30_000, 300, 300, 30_000:  # the first two compile
            began = time.perf_counter()
            mean = float(totals(steps).mean())
            seconds[steps] = time.perf_counter() - began
        rate = JOB.runs * (30_000 - 300) / (seconds[30_000] - seconds[300])
        print(f"{name:10} {rate / 1e6:8,.1f} M steps/s, mean total reward {mean:,.1f}", flush=True)


if __name__ == "__main__":
    main()
