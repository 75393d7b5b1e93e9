"""What an agent may ask of a class, as in `needs = (needs.arms, needs.unit_rewards)`.

Each function takes the `Problem`, and says what is missing, or gives None.
"""

import math

from gril_jax.agents._protocol._problem import Problem
from gril_jax.envs._forms._model import Form, has
from gril_jax.envs._forms._tabular import Mdps

__all__ = [
    "arms",
    "bounded_rewards",
    "features",
    "likelihoods",
    "listed_mdp",
    "members",
    "outcomes",
    "percepts_alone",
    "policies",
    "seen_state",
    "unit_rewards",
]


def members(problem: Problem) -> str | None:
    """A finite class, and not a family from which each run draws a truth."""
    if not problem.draws_truths:
        return None
    return f"it needs a finite class, and {problem.name} draws a new member for each run"


def likelihoods(problem: Problem) -> str | None:
    """A posterior can be kept."""
    if problem.draws_truths or has(problem.model, "update"):
        return None
    return f"it needs likelihoods for its posterior, and {problem.name} has no method update"


def policies(problem: Problem) -> str | None:
    """The members' optimal policies, as `problem.plan`."""
    if problem.solver:
        return None
    return "it needs the members' optimal policies, and the class has no solver"


def outcomes(problem: Problem) -> str | None:
    """A model that lists its outcomes, as `problem.form`."""
    if isinstance(problem.model, Form):
        return None
    return f"it needs a model that lists outcomes, and {problem.name} does not"


def percepts_alone(problem: Problem) -> str | None:
    """Whether an agent that knows only the percepts can tell its rewards and its choices."""
    if not getattr(problem.model, "rewards_seen", True):
        return "it needs rewards in its percepts, and the class hides them"
    if problem.mask is not None:
        return "it needs every action in every state, since it does not see which are forbidden"
    return (
        None if problem.form.percepts() else f"it needs the percepts, and {problem.name} lists none"
    )


def arms_or_outcomes(problem: Problem) -> str | None:
    return arms(problem) and outcomes(problem)


def arms(problem: Problem) -> str | None:
    """A bandit."""
    if problem.has_arms:
        return None
    return f"it needs a bandit, where no action changes what follows, and {_state_of(problem)}"


def seen_state(problem: Problem) -> str | None:
    """The agent sees the state, as in MDPs and bandits."""
    if problem.states:
        return None
    return f"it needs a state that the agent sees, as in MDPs and bandits, and {_state_of(problem)}"


def _state_of(problem: Problem) -> str:
    model = problem.model
    if not isinstance(model, Form):
        return f"{problem.name} does not say that it is a bandit, by action_gap and expected_reward"
    if model.states == 1:
        return "the class hides its rewards"
    return f"the class has {model.states:,} {'' if model.shows_state else 'hidden '}states"


def bounded_rewards(problem: Problem) -> str | None:
    """Rewards within a finite range."""
    if math.isfinite(problem.reward_range[1]):
        return None
    return "it needs bounded rewards, and these are Gaussian"


def typical_reward(problem: Problem) -> str | None:
    if problem.environments.stated.mean is not None or not bounded_rewards(problem):
        return None
    return "its prior needs a mean, and the class states no range of rewards; give mean"


def unit_rewards(problem: Problem) -> str | None:
    """Rewards in [0, 1]."""
    low, high = problem.reward_range
    if low >= 0 and high <= 1:
        return None
    rewards = f"run from {low:g} to {high:g}" if math.isfinite(high) else "are Gaussian"
    return f"its Beta prior needs rewards in [0, 1], and the class's {rewards}"


def features(problem: Problem) -> str | None:
    """Arms that have features."""
    if has(problem.model, "arm_features"):
        return None
    return f"it needs arms with features, and {problem.name} has none"


def listed_mdp(problem: Problem) -> str | None:
    """MDPs or Bernoulli bandits, as tables."""
    if isinstance(problem.model, Mdps):
        return None
    return f"it needs an MDP that lists its next states and rewards, and {problem.name} is none"
