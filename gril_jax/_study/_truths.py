"""Each run's random stream, and its truth."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gril_jax._numerics import _streams
from gril_jax._study._experiment import Experiment
from gril_jax._support._settings import has_user_code, is_ours

_DRAWN = 2**32  # stands for the truth's index in the streams of runs that draw theirs


def assign(experiment: Experiment, runs: Any) -> tuple[NDArray[np.uint64], NDArray[np.int32]]:
    """The stream and the true member of the runs with these numbers, each by (truth, run)."""
    fixed = fixed_truths(experiment)
    rows = np.array([_DRAWN]) if fixed is None else fixed
    numbers = np.asarray(runs)
    streams = _streams.streams(experiment.seed, rows[:, None], numbers[None, :])
    if fixed is not None:
        return streams, np.repeat(fixed[:, None], len(runs), axis=1).astype(np.int32)
    word = _streams.fold(streams, np.array([_streams.Purpose.TRUTH << 32]))
    cdf = experiment.truths.prior.cumsum()
    uniform = (word >> np.uint64(11)) * 2.0**-53
    return streams, np.searchsorted(cdf / cdf[-1], uniform, side="right").astype(np.int32)


def fixed_truths(experiment: Experiment) -> NDArray[Any] | None:
    """The member for each label of the `truth` axis, or None if runs draw theirs."""
    if isinstance(experiment.truth, int):
        return np.array([experiment.truth])
    return np.arange(len(experiment.truths)) if experiment.truth == "each" else None


def possible_truths(experiment: Experiment) -> NDArray[Any]:
    """In ascending order, the members that can be a run's truth, however many runs there are."""
    fixed = fixed_truths(experiment)
    return np.flatnonzero(experiment.truths.prior) if fixed is None else fixed


def solved_truths(experiment: Experiment) -> NDArray[Any]:
    """The truths whose optimum is computed. Where it is safe, only those that some run draws."""
    needs_all = (
        experiment.truths.model.name == "pomdps"  # whose bounds share one budget of work
        or any(metric.name == "expected_regret" for metric in experiment.metrics)
        or experiment.has_user_model
        or has_user_code(experiment.agents)
        or not all(map(is_ours, experiment.metrics))
    )
    if needs_all or experiment.truth != "prior" or experiment.runs >= 4 * len(experiment.truths):
        return possible_truths(experiment)
    return np.unique(assign(experiment, range(experiment.runs))[1])
