"""How a variable of a result is described, by the metric that gives it and in the result itself."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Column(NamedTuple):
    """One number at each checkpoint, or one for each of the `labels` along the dimension `dim`."""

    name: str
    title: str = ""  # for figures, with its unit; by default the name
    dim: str | None = None
    labels: Sequence[str | int] = ()
    plotted: bool = True  # whether a result folder and the report get its figure
    printed: bool = True  # whether `gril run` ends with it
    compared: bool = True  # whether it has paired differences
    is_regret: bool = False  # if so, results also give its worst case over the truths
    is_share: bool = False  # whether it lies from 0 to 1
    slack: str | None = None  # for a lower bound: the column to add to get the upper bound
    finished: str | None = None  # for a time to an event: the column that is 0 until the event
    stand_in: str | None = None  # the column to report for an agent that lacks this one

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.labels),) if self.dim else ()


def minor_column(name: str, title: str = "", **more: Any) -> Column:
    """A column that is stored and summarised, and shown only when asked for."""
    return Column(name, title, plotted=False, printed=False, compared=False)._replace(**more)
