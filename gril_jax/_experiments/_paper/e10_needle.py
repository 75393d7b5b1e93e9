"""Needle bandits

Member i of n pays 1 − ε on a safe arm and 1 on its own; here ε = 0.07 and γ = 0.9. Thompson
sampling finds the needle at a low Bayes value, while the Bayes agent keeps to the safe arm at
linear regret. With resampling steps t_i, Thompson sampling's value is the mean of γ^(t_i − 1) over
i ≤ n, and its regret the mean of t_i − 1. The paper's value redraws refuted members. The safe arm
is Bayes-optimal if ε ≤ 1 − (1 − γⁿ) / (n (1 − γ)); the paper's condition is wrong for n = 2. Dots
are predictions.
"""

import numpy as np

import gril_jax as gril
from gril_jax._experiments._paper import claims

GAMMA, EPSILON, STEPS = 0.9, 0.07, 1000
DISCOUNT = gril.discounts.Geometric(GAMMA)
AGENTS = {
    "Algorithm 1": gril.agents.Thompson(),
    "every step": gril.agents.Thompson(epoch_length=1),
    "Bayes": gril.agents.Bayes(),
}


def predictions(n: int) -> list[tuple[float, float]]:
    """Each agent's Bayes value and regret."""
    starts = [1]
    while len(starts) < n:
        starts.append(starts[-1] + DISCOUNT.horizon(starts[-1], 0.5 / np.sqrt(starts[-1])))
    waits = (np.array(starts) - 1, np.arange(n))
    epochs, steps = ((float(np.mean(GAMMA**wait)), float(np.mean(wait))) for wait in waits)
    return [epochs, steps, max(steps, (1 - EPSILON, EPSILON * STEPS))]


def run(quick: bool) -> claims.Finding:
    sizes, values, regrets = [2, 10] if quick else [2, 3, 5, 10, 20], [], []
    for n in sizes:
        needles = gril.envs.needle(members=n, epsilon=EPSILON)
        values.append(claims.of_rows(gril.measures.bayes_value(needles, AGENTS, discount=DISCOUNT)))
        result = gril.simulate(needles, AGENTS, discount=DISCOUNT, steps=STEPS, checkpoints=[])
        regrets.append(claims.over_runs(result["regret"][:, 0, :, 0].to_numpy().T))
    exact = np.array([predictions(n) for n in sizes])

    figure, axes = claims.panels(("$n$", "Bayes value"), ("$n$", f"regret after {STEPS:,} steps"))
    for k, (ax, found) in enumerate(zip(axes, (values, regrets), strict=True)):
        for i, label in enumerate(AGENTS):
            claims.draw(ax, sizes, claims.Estimate(*np.array(found)[:, :, i].T), label)
        ax.plot(sizes, exact[..., k], "k.")
        ax.set_xticks(sizes)

    ten, paper = sizes.index(10), f"{1 / (10 - 9 * GAMMA):.3f}"
    checks = []
    for i, (label, wrong) in enumerate(zip(AGENTS, (paper, paper, ""), strict=True)):
        value, regret = exact[ten, i]
        checks += [
            claims.equal(f"{label}, n = 10: the Bayes value", values[ten].at(i), value, wrong),
            claims.equal(f"{label}, n = 10: the regret", regrets[ten].at(i), regret),
        ]
    safe = f"{1 - EPSILON:g}, from the safe arm"
    checks += [claims.equal("Bayes, n = 2: the Bayes value", values[0].at(2), exact[0, 2, 0], safe)]
    return claims.Finding(figure, checks)
