"""Classes of environments. Each `kind` of an experiment file is the function of that name."""

from gril_jax.envs._builders._arrays import bandits, machines, mdps, random_bandits, random_mdps
from gril_jax.envs._builders._functions import countable, from_function, from_history
from gril_jax.envs._builders._gaussian import (
    gaussian_bandits,
    linear_bandits,
    random_gaussian_bandits,
)
from gril_jax.envs._builders._gymnasium import gymnasium
from gril_jax.envs._builders._parametric import custom, from_model, parametric
from gril_jax.envs._builders._pomdps import pomdps
from gril_jax.envs._class import EnvironmentClass
from gril_jax.envs._files._writer import write_pomdp
from gril_jax.envs._forms._model import Forecast, Form, Model, Percept
from gril_jax.envs._named._domains import cheese_maze, kuhn_poker, line_maze, rock_paper_scissors
from gril_jax.envs._named._mazes import gridworld
from gril_jax.envs._named._problems import (
    chain,
    deep_sea,
    echo,
    heaven_hell,
    needle,
    one_best_arm,
    random_river_swim,
    river_swim,
    standard_river_swim,
    tiger,
    trap,
    unlocking,
)

__all__ = [
    "EnvironmentClass",
    "Forecast",
    "Form",
    "Model",
    "Percept",
    "bandits",
    "chain",
    "cheese_maze",
    "countable",
    "custom",
    "deep_sea",
    "echo",
    "from_function",
    "from_history",
    "from_model",
    "gaussian_bandits",
    "gridworld",
    "gymnasium",
    "heaven_hell",
    "kuhn_poker",
    "line_maze",
    "linear_bandits",
    "machines",
    "mdps",
    "needle",
    "one_best_arm",
    "parametric",
    "pomdps",
    "random_bandits",
    "random_gaussian_bandits",
    "random_mdps",
    "random_river_swim",
    "river_swim",
    "rock_paper_scissors",
    "standard_river_swim",
    "tiger",
    "trap",
    "unlocking",
    "write_pomdp",
]
