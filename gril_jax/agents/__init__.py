"""The agents, the parts of a sampler, and the protocol for writing any other agent.

An experiment file can name every agent in `__all__`, by its `kind`.
"""

from gril_jax._base._records import static
from gril_jax.agents import needs
from gril_jax.agents._protocol._actor import Actor
from gril_jax.agents._protocol._agent import Agent
from gril_jax.agents._protocol._posterior import Posterior
from gril_jax.agents._protocol._problem import Problem
from gril_jax.agents._protocol._shortcuts import Counting, Pace, Pausing
from gril_jax.agents._rivals._estimating import Rlsvi, Ucbvi, Ucrl2
from gril_jax.agents._rivals._index import EpsilonGreedy, Gittins, KlUcb, LinUcb, Ucb1
from gril_jax.agents._rivals._learner import Mdl, Optimistic
from gril_jax.agents._rivals._model_free import BayesianQ, QLearning
from gril_jax.agents._rivals._searching import Bayes, BayesExp, Greedy, Inq, KnowledgeSeeking
from gril_jax.agents._sampling._conjugate import BetaArms, DirichletMdp, GaussianArms, LinearWeights
from gril_jax.agents._sampling._context_tree import ContextTree
from gril_jax.agents._sampling._contexts import ContextPsrl
from gril_jax.agents._sampling._members import Members
from gril_jax.agents._sampling._sampler import Belief, Sampler, Schedule, Use
from gril_jax.agents._sampling._schedules import Doubling, EveryStep, InEpochs, Return
from gril_jax.agents._sampling._thompson import (
    BetaThompson,
    Boss,
    GaussianThompson,
    Informed,
    LinearThompson,
    Psrl,
    Random,
    Thompson,
)
from gril_jax.agents._sampling._uses import BestArm, FollowPlan, Replan, TopTwo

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
    "Counting",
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
    "Pausing",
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
    "needs",
    "static",
]
