"""The rate under late feedback, as a share of the rate without it.

python benchmarks/feedback.py

Each figure is the median of five rounds, in each of which all settings run in turn.
"""

import json
import warnings

import numpy as np

import gril_jax as gril

ARMS = [0.5] + 9 * [0.4]
RIVERS = {"discount": gril.discounts.Geometric(0.95), "steps": 100_000, "runs": 4096}
STUDIES = {
    "`beta_thompson`, ten arms": (gril.envs.bandits(ARMS), gril.agents.BetaThompson(), {}),
    "`gaussian_thompson`, ten arms": (
        gril.envs.gaussian_bandits(ARMS),
        gril.agents.GaussianThompson(),
        {},
    ),
    "`thompson`, 256 rivers": (gril.envs.river_swim(members=256), gril.agents.Thompson(), RIVERS),
}
FEEDBACK = [{}, {"delay": 10}, {"delay": 1000}, {"batch": 100}]


def main() -> None:
    warnings.simplefilter("ignore")
    print("| Study | Million steps a second |", *(f"{x} |" for x in FEEDBACK[1:]))
    for name, (made, agent, sizes) in STUDIES.items():
        run, seconds = {"steps": 10_000, "runs": 1024} | sizes, np.zeros((5, len(FEEDBACK)))
        for turn, i in np.ndindex(seconds.shape):
            result = gril.simulate(made, agent, feedback=FEEDBACK[i], progress=False, **run)
            seconds[turn, i] = json.loads(result.attrs["details"])["run_seconds"]
        rate = run["steps"] * run["runs"] / np.median(seconds[:, 0]) / 1e6
        shares = np.median(seconds[:, :1] / seconds[:, 1:], axis=0)
        print(f"| {name} | {rate:.3g} |", *(f"{x:.2f} |" for x in shares))


if __name__ == "__main__":
    main()
