"""Where a study's shards wait, and which runs they still lack.

A study needs two things of its shards: every run below `Study.kept` one by one, and the sums of all
its runs. A shard that is not kept has only sums, so it serves only as a whole.
"""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

from gril_jax._base import _limits
from gril_jax._results._assembling import Share
from gril_jax._results._dataset import Shard
from gril_jax._study._running import steps_done
from gril_jax._study._study import Study


class Piece(NamedTuple):
    """What a sink knows of a shard without reading it."""

    runs: range
    is_kept: bool
    steps_left: int = 0
    is_stored: bool = False  # whether it is a part of a folder's finished result

    def serves(self, runs: range) -> bool:
        """Whether it can give the first of these `runs`, and no run after them."""
        if self.is_kept and not self.steps_left:
            return runs.start in self.runs
        return self.runs.start == runs.start and self.runs.stop <= runs.stop


class Missing(NamedTuple):
    begun: list[Piece]
    absent: list[range]  # each is all kept, or not at all
    steps: int


class Sink:
    """Keeps a study's shards in memory. `ShardFiles` keeps them in a folder."""

    resumable = False  # whether it also wants unfinished shards now and then

    def __init__(self, study: Study) -> None:
        self.study = study
        self.costs: dict[Piece, Shard] = {}  # every piece, with its shard's seconds and kernels
        self._shards: dict[Piece, Shard] = {}

    def check_room(self, runs: int) -> None:
        """Refuse if a result that keeps so many runs would not fit."""
        needed = self.study.working_bytes + 2 * runs * self.study.run_bytes
        advice = "pass out, set keep_runs, or use fewer checkpoints"
        _limits.check_memory("the result", needed, advice)

    def get(self, piece: Piece) -> Shard:
        return self._shards[piece]

    def _delete(self, piece: Piece) -> None:
        del self._shards[piece]

    def put(self, shard: Shard) -> None:
        """Add a shard, in place of any earlier state of it."""
        piece = self.piece_of(shard)
        self._shards[piece] = shard
        self.costs = {k: x for k, x in self.costs.items() if k[:2] != piece[:2] or k.is_stored}
        self.costs[piece] = shard.without_runs()

    def put_joined(self, shard: Shard, beside: set[Piece]) -> None:
        """Add a shard's sums to those of its neighbours among `beside`, which it then joins.

        So the runs that are not kept take no more room than one shard's sums.
        """
        edges = shard.runs.start, shard.runs.stop
        neighbours = [x for x in beside if x.runs.stop == edges[0] or x.runs.start == edges[1]]
        begun = [x for x in self.costs if x.steps_left and x[:2] == (shard.runs, False)]
        for piece in neighbours:
            shard = shard.joined(self.get(piece))
        self.put(shard)
        for piece in (x for x in (*neighbours, *begun) if x in self.costs):
            self._delete(piece)
            del self.costs[piece]
        beside ^= {*neighbours, self.piece_of(shard)}

    def piece_of(self, shard: Shard) -> Piece:
        left = len(shard.runs) * self.study.run_steps - steps_done(self.study, shard)
        return Piece(shard.runs, shard.is_kept, max(left, bool(shard.pending)))

    def kept_of(self, runs: range) -> range:
        return runs[: self.study.kept - runs.start]

    def missing(self, runs: range) -> Missing:
        kept = _chain(self.kept_of(runs), (x for x in self.costs if x.is_kept), runs.stop)
        coming = (Piece(own, True) for own, piece in kept if not piece)
        counted = _chain(runs, [*self.costs, *coming], runs.stop)
        begun = list(dict.fromkeys(x for _, x in kept + counted if x and x.steps_left))
        absent = [own for own, piece in kept + counted if not piece]
        steps = sum(x.steps_left for x in begun) + sum(map(len, absent)) * self.study.run_steps
        return Missing(begun, absent, steps)

    def counted(self, runs: range) -> dict[Piece, range]:
        """Once nothing is missing: the pieces that give the sums of `runs`, and their parts."""
        return {piece: own for own, piece in _chain(runs, self.costs, runs.stop) if piece}

    def kept(self, runs: range) -> dict[Piece, range]:
        """The same for those of the `runs` that are kept."""
        pieces = (piece for piece in self.costs if piece.is_kept)
        return {piece: own for own, piece in _chain(self.kept_of(runs), pieces, runs.stop) if piece}

    def finished(self, runs: range) -> dict[Piece, range]:
        """The same at any time, as far as the first run that is missing."""
        pieces = (piece for piece in self.costs if piece.is_kept and not piece.steps_left)
        links = takewhile(lambda link: link[1], _chain(self.kept_of(runs), pieces, runs.stop))
        return {piece: own for own, piece in links if piece}

    def used(self, runs: range) -> list[Shard]:
        """The costs of the shards that make up a result of these `runs`."""
        return [self.costs[piece] for piece in self.kept(runs) | self.counted(runs)]

    def shares(self, runs: range, *, summing: bool = True) -> Iterator[Share]:
        """What makes up a result of these `runs`. If all are kept, `summing` may be left out."""
        kept = self.kept(runs)
        counted = self.counted(runs) if summing or self.kept_of(runs) != runs else {}
        for piece in sorted(kept | counted, key=lambda x: (x.runs.start, x.is_kept)):
            shard = self.get(piece)
            yield Share(*(shard.cut(x[piece]) if piece in x else None for x in (kept, counted)))


def _chain(runs: range, pieces: Iterable[Piece], most: int) -> list[tuple[range, Piece | None]]:
    """Cover `runs` from the first on, each time with the piece that reaches furthest, or None.

    No piece that serves only as a whole may reach beyond the run `most`.
    """
    waiting = sorted(pieces, key=lambda piece: piece.runs.start, reverse=True)
    links: list[tuple[range, Piece | None]] = []
    while runs:
        started = []
        while waiting and waiting[-1].runs.start <= runs.start:
            started.append(waiting.pop())
        serving = (piece for piece in started if piece.serves(range(runs.start, most)))
        best = max(serving, key=lambda x: (x.runs.stop, -x.steps_left), default=None)
        stop = best.runs.stop if best else waiting[-1].runs.start if waiting else runs.stop
        links.append((runs[: stop - runs.start], best))
        runs = runs[stop - runs.start :]
    return links
