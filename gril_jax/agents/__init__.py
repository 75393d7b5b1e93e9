"""The agents, the parts of a sampler, and the protocol for writing any other agent."""

from gril_jax._core._records import static
from gril_jax.agents._conjugate import BetaArms, DirichletMdp, GaussianArms, LinearWeights
from gril_jax.agents._context_tree import ContextTree
from gril_jax.agents._contexts import ContextPsrl
from gril_jax.agents._estimating import Rlsvi, Ucbvi, Ucrl2
from gril_jax.agents._index import EpsilonGreedy, Gittins, KlUcb, LinUcb, Ucb1
from gril_jax.agents._learner import Mdl, Optimistic
from gril_jax.agents._members import Members
from gril_jax.agents._model_free import BayesianQ, QLearning
from gril_jax.agents._posterior import Posterior
from gril_jax.agents._problem import Problem
from gril_jax.agents._protocol import Actor, Agent, Pace
from gril_jax.agents._sampler import Belief, Sampler, Schedule, Use
from gril_jax.agents._schedules import Doubling, EveryStep, InEpochs, Return
from gril_jax.agents._searching import Bayes, BayesExp, Greedy, Inq, KnowledgeSeeking
from gril_jax.agents._thompson import (
    BetaThompson,
    Boss,
    GaussianThompson,
    Informed,
    LinearThompson,
    Psrl,
    Random,
    Thompson,
)
from gril_jax.agents._uses import BestArm, FollowPlan, Replan, TopTwo

__all__ = [
    "Actor",
    "Agent",
    "Bayes",
    "BayesExp",
    "BayesianQ",
    "Belief",
    "BestArm",
    "BetaArms",
    "BetaThompson",
    "Boss",
    "ContextPsrl",
    "ContextTree",
    "DirichletMdp",
    "Doubling",
    "EpsilonGreedy",
    "EveryStep",
    "FollowPlan",
    "GaussianArms",
    "GaussianThompson",
    "Gittins",
    "Greedy",
    "InEpochs",
    "Informed",
    "Inq",
    "KlUcb",
    "KnowledgeSeeking",
    "LinUcb",
    "LinearThompson",
    "LinearWeights",
    "Mdl",
    "Members",
    "Optimistic",
    "Pace",
    "Posterior",
    "Problem",
    "Psrl",
    "QLearning",
    "Random",
    "Replan",
    "Return",
    "Rlsvi",
    "Sampler",
    "Schedule",
    "Thompson",
    "TopTwo",
    "Ucb1",
    "Ucbvi",
    "Ucrl2",
    "Use",
    "static",
]
