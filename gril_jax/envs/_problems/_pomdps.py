"""Named classes of POMDPs."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from gril_jax._support import _checks
from gril_jax.envs._builders._pomdps import pomdps
from gril_jax.envs._contracts._class import FiniteClass, kind
from gril_jax.envs._problems._mdps import evenly_spaced


@kind
def tiger(
    *,
    members: int = 4,
    rewards_seen: bool = True,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """The tiger problem with unknown hearing, from 0.75 to 0.95; 0.85 if there is one member.

    Action 0 listens, costs 1, and names the tiger's door with the member's probability. Actions 1
    and 2 open a door, which pays 10, or −100 if the tiger is there. Then it hides afresh.
    """
    hearing = evenly_spaced(0.75, 0.95, _checks.integer("members", members, 1, 4096))[:, None, None]
    transitions = np.full((1, 2, 3, 2), 0.5)
    transitions[0, :, 0] = np.eye(2)
    observations = np.full((len(hearing), 3, 2, 2), 0.5)
    observations[:, 0] = np.where(np.eye(2), hearing, 1 - hearing)
    rewards = [[[-1, -100, 10], [-1, 10, -100]]]
    made = pomdps(
        transitions, observations, rewards, rewards_seen=rewards_seen, prior=prior, names=names
    )
    labels = {"action": ["listen", "open left", "open right"], "observation": ["left", "right"]}
    return dataclasses.replace(made, labels=labels)


@kind
def heaven_hell(
    *,
    members: int = 4,
    length: int = 2,
    rewards_seen: bool = True,
    prior: ArrayLike | None = None,
    names: Sequence[str] | None = None,
) -> FiniteClass:
    """Two gates, and a priest who may lie about which is heaven's.

    The run starts at the gates, at one end of a corridor; the priest is `length` steps away at the
    other. Actions 0 and 1 walk to and from him. He names heaven's gate with the member's
    probability, from 0 to 1, each time the walker arrives or stays. Actions 2 and 3, at the gates,
    enter the left or the right one: heaven pays 1, hell −1, and heaven is then placed afresh.
    """
    honesty = evenly_spaced(0, 1, _checks.integer("members", members, 1, 4096))[:, None, None]
    cells = _checks.integer("length", length, 1, 30) + 1
    cell, side = np.arange(cells), np.eye(2)
    walks = [np.minimum(cell + 1, cells - 1), np.maximum(cell - 1, 0), cell, cell]
    transitions = np.stack([np.kron(np.eye(cells)[to], side) for to in walks], axis=1)
    transitions[:2, 2:, :2] = 0.5  # a state is 2 × cell + heaven's side
    rewards = np.zeros((2 * cells, 4))
    rewards[:2, 2:] = 2 * side - 1
    observations = np.zeros((len(honesty), 4, 2 * cells, 3))
    observations[..., :-2, 0] = 1
    observations[..., -2:, 1:] = np.where(side, honesty, 1 - honesty)[:, None]
    made = pomdps(
        transitions[None],
        observations,
        rewards[None],
        np.repeat(np.eye(1, cells), 2) / 2,
        rewards_seen=rewards_seen,
        prior=prior,
        names=names,
    )
    actions = ["to priest", "to gates", "left gate", "right gate"]
    labels = {"action": actions, "observation": ["nothing", "left", "right"]}
    return dataclasses.replace(made, labels=labels)
