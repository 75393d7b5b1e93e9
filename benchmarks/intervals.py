"""How often the 95% intervals miss, in many small studies that are cut from one large one.

The large one's mean stands for the true one. Arguments choose some of the cases.
"""

import dataclasses
import sys
import warnings

import numpy as np
import pandas as pd
from scipy import stats

import gril_jax as gril
from gril_jax._results._dataset import Shard
from gril_jax._results._statistics._sums import RunSums
from gril_jax._study._execute import Pool, complete, prepare, stopping_point
from gril_jax._study._experiment import Experiment, Target
from gril_jax.agents import BetaThompson, GaussianThompson, Thompson

STUDIES, RUNS = 1000, 2**20
TWO = [[0.6, 0.4], [0.4, 0.6]]
# The class, the agent, the steps, the metric, and a relative half-width to stop at.
CASES = {
    "ten arms": (gril.envs.one_best_arm(), BetaThompson(), 100, "regret", 0.01),
    "gaussian": (gril.envs.gaussian_bandits([1, 0.5, 0]), GaussianThompson(), 600, "regret", None),
    "two bandits": (gril.envs.bandits(TWO), Thompson(), 200, "regret", 0.08),
    "prior 0.999": (gril.envs.bandits(TWO, prior=[0.999, 0.001]), Thompson(), 200, "regret", None),
    "rivers": (gril.envs.river_swim(), Thompson(), 2000, "regret", 0.2),
    "rivers, expected": (gril.envs.river_swim(), Thompson(), 2000, "expected_regret", 0.05),
    "trap": (gril.envs.trap(), Thompson(), 200, "regret", 0.1),
}


def shares(result, metric: str, stretches: list[slice]) -> dict:
    mean, rows = float(result[metric].mean()), []
    for runs in stretches:
        rows.append(gril.summarise(result.isel(run=runs)).query("metric == @metric"))
    found = pd.concat(rows)
    missed = (mean < found["low"]) | (found["high"] < mean)
    margin = stats.t.ppf(0.975, found["runs"] - 1) * found["stderr"]
    return {
        "runs": found["runs"].median(),
        "studies": len(found),
        "Student misses": np.mean(abs(found["mean"] - mean) > margin),
        "misses": missed.mean(),
        "marked": found["doubtful"].mean(),
        "marked but sound": np.mean(~missed & found["doubtful"]),
        "misses unmarked": np.mean(missed & ~found["doubtful"]),
        "widened": np.nanmedian((found["high"] - found["low"]) / (2 * margin)),
    }


def stopped(study, result, metric: str, relative: float) -> list[slice]:
    """The runs that `until` takes, in one study after another."""
    target = Target(relative=relative, metric=metric)
    study.experiment, found, first = dataclasses.replace(study.experiment, until=target), [], 0

    def sums_to(runs: int) -> tuple[RunSums, float]:
        part = result.isel(run=slice(first, first + runs), t=[-1])
        own = range(part.sizes["run"])
        shard = Shard(own, part["member"].to_numpy(), {metric: part[metric].to_numpy()})
        return RunSums.of(shard, study.columns, []), 0.0

    while len(found) < STUDIES and first < RUNS - 2**16:
        found.append(slice(first, first + stopping_point(study, sums_to, lambda _: None)[0]))
        first = found[-1].stop
    return found


def main() -> None:
    warnings.simplefilter("ignore")
    rows = []
    for name in sys.argv[1:] or CASES:
        made, agent, steps, metric, relative = CASES[name]
        given = {"steps": steps, "runs": RUNS, "checkpoints": [], "metrics": [metric]}
        study = prepare(
            Experiment.of(made, agent, discount=gril.discounts.Geometric(0.95), **given)
        )
        result = complete(study, Pool())[[metric, "member"]]
        for size in (64, 256, 1024):
            stretches = [slice(i * size, (i + 1) * size) for i in range(STUDIES)]
            rows.append({"class": name, "stop": "fixed"} | shares(result, metric, stretches))
        if relative:
            stretches = stopped(study, result, metric, relative)
            rows.append({"class": name, "stop": "until"} | shares(result, metric, stretches))
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:,.3f}".format))


if __name__ == "__main__":
    main()
