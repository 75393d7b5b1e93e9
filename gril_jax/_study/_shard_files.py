"""A study's shards in a folder, where they outlast an interruption.

A finished shard is saved as an .npz, and if all runs are kept it also goes at once into a draft of
the result, while the next one is computed. Only the .npz files outlast the process. In a study's
first seconds they are put off, so that a short study writes its runs only once.
"""

import math
import re
import shutil
import time
import warnings
from collections import deque
from contextlib import suppress
from pathlib import Path

import numpy as np
import xarray as xr

import gril_jax
from gril_jax._base._errors import DamagedError, InputError
from gril_jax._base._limits import format_bytes
from gril_jax._results import _dataset
from gril_jax._results._assembling import Share
from gril_jax._results._basis import Basis
from gril_jax._results._dataset import Shard, details_of, metrics_of
from gril_jax._results._statistics._sample import Sample
from gril_jax._results._statistics._sums import RunSums, held_by
from gril_jax._results._storage._drafts import Draft
from gril_jax._results._storage._folder import WORK, Folder
from gril_jax._results._storage._netcdf import (
    RESULT,
    open_result,
    open_verified,
    stored_shards,
)
from gril_jax._results._storage._shards import read_shard, write_shard
from gril_jax._study._provenance import layout_of
from gril_jax._study._sink import Piece, Sink
from gril_jax._study._study import Study

UNSAVED_SECONDS = 10.0  # from a study's start, in which finished shards get no .npz
_DRAFT = ".result.partial"


class ShardFiles(Sink):
    """A folder's runs: those of its earlier result, and an .npz for each later shard."""

    resumable = True

    def __init__(self, study: Study, folder: Folder, wanted: range, overwrite: bool) -> None:
        super().__init__(study)
        self.folder, self.wanted, self.path = folder, wanted, folder.shard_folder
        self.earlier = _earlier_result(folder, study, wanted, overwrite)
        self.earlier_kept = self.earlier_runs = range(0)
        self.draft: Draft | None = None
        self._only_in_draft: set[Piece] = set()
        (self.path / _DRAFT).unlink(missing_ok=True)
        self._saves_from = -math.inf if self._files() else time.monotonic() + UNSAVED_SECONDS
        if self.earlier is not None:
            self._list_earlier(self.earlier)
        for runs, is_kept in self._files():
            if runs.start in wanted:
                self._list_file(runs, is_kept, overwrite)

    def _list_earlier(self, earlier: xr.Dataset) -> None:
        self.earlier_kept = self.earlier_runs = _dataset.runs_of(earlier)
        self.study.kept = max(self.study.kept, self.earlier_kept.stop)  # no stored run is deleted
        costless = Shard(range(0), np.empty((0, 0), np.int32), {})  # its details have the costs
        for runs in _dataset.pieces_of(earlier, self.study.shard_runs):
            self.costs[Piece(runs, True, is_stored=True)] = costless
        if sums := held_by(earlier):
            self.earlier_runs = sums.runs
            if self._suffice(sums):
                self.costs[Piece(sums.runs, False, is_stored=True)] = costless

    def _list_file(self, runs: range, is_kept: bool, overwrite: bool) -> None:
        """A file that fails its checksums is deleted."""
        file = self._file(runs, is_kept)
        try:
            shard, basis = read_shard(file, runs)
        except DamagedError:
            warnings.warn(f"{file} is damaged, and is computed again", stacklevel=2)
            file.unlink()
            return
        if unlike := basis.difference(self.study.basis):
            if not overwrite:
                raise _cannot_go_on(self.path, unlike)
            file.unlink()
        elif self._suffice(shard.sums) if shard.sums else self._needed() <= shard.metrics.keys():
            self.costs[self.piece_of(shard)] = shard.without_runs()

    def _needed(self) -> set[str]:
        return self.study.columns.keys() - self.study.skimmed

    def _suffice(self, sums: RunSums) -> bool:
        """Whether they have all that this study sums, which another `until` may change."""
        return self._needed() <= sums.own.keys() and set(self.study.pairs) <= set(sums.pairs)

    def check_room(self, runs: int) -> None:
        check_disk(self.folder.path, (runs - len(self.earlier_kept)) * self.study.run_bytes)

    def get(self, piece: Piece) -> Shard:
        if self.draft and piece in self._only_in_draft:
            shard = self.draft.read(piece.runs)
            return self.costs[piece]._replace(member=shard.member, metrics=shard.metrics)
        if not piece.is_stored:
            return self._shards.get(piece) or read_shard(self._file(*piece[:2]), piece.runs)[0]
        assert self.earlier is not None
        if sums := not piece.is_kept and held_by(self.earlier):
            return _dataset.shard_with(sums)
        return _dataset.shard_of(self.earlier, piece.runs, self.study.columns)

    def put(self, shard: Shard) -> None:
        super().put(shard)
        drafted = self._extend_draft()
        if shard.pending or self._should_save(self._shards.keys() - drafted):
            self._save_all()
        for piece in self._shards.keys() & drafted:
            self._only_in_draft.add(piece)
            del self._shards[piece]

    def _extend_draft(self) -> set[Piece]:
        """Add the finished runs that come next to the draft, and return their pieces."""
        ready = self.finished(self.draft.missing_runs if self.draft else self.wanted)
        if not ready or not (self.draft or self._needs_draft(sum(map(len, ready.values())))):
            return set()
        self.folder.check_lock()
        if not self.draft:
            self.path.mkdir(parents=True, exist_ok=True)
            self.draft = Draft(layout_of(self.study, self.wanted), self.path / _DRAFT)
        shards = (self.get(piece).cut(own) for piece, own in ready.items())
        # Nothing is read back from a draft while it is being written, or once that has failed.
        only_in_draft, self._only_in_draft = self._only_in_draft, set()
        self.draft.add(Share(shard, shard) for shard in shards)
        self._only_in_draft = only_in_draft
        return set(ready)

    def _needs_draft(self, finished_runs: int) -> bool:
        """Whether more is to be computed, for a new result that will keep exactly `wanted`."""
        return (
            finished_runs < len(self.wanted)
            and not self.study.experiment.until
            and self.kept_of(self.wanted) == self.wanted
            and len(self.wanted) >= len(self.earlier_runs)
        )

    def _should_save(self, in_memory: set[Piece]) -> bool:
        if self.draft and not self.draft.missing_runs:  # the result is all but finished
            return False
        held = sum(len(x.runs) for x in in_memory if x.is_kept) * self.study.run_bytes
        return held > self.study.held_bytes or time.monotonic() > self._saves_from

    def _save_all(self) -> None:
        self._saves_from = -math.inf
        for piece in [*self._shards, *self._only_in_draft]:
            self.folder.check_lock()
            self.path.mkdir(parents=True, exist_ok=True)
            write_shard(self.get(piece), self.study.basis, self._file(*piece[:2]))
            self._shards.pop(piece, None)
            self._only_in_draft.discard(piece)

    def _delete(self, piece: Piece) -> None:
        if not self._shards.pop(piece, None):
            self._file(*piece[:2]).unlink()

    def close(self) -> None:
        with suppress(OSError, InputError):  # shards are left only after another error
            self._save_all()
        with suppress(OSError, InputError):
            self.folder.check_lock()
            (self.path / _DRAFT).unlink()
        if self.draft:
            self.draft.close()
        if self.earlier is not None:
            self.earlier.close()

    def clear(self, done: range) -> None:
        """Remove the shards whose runs are all among those `done`, and what a kill left."""
        for runs, is_kept in self._files():
            if runs.start in done and runs[-1] in done:
                self._file(runs, is_kept).unlink()
        for partial in self.path.glob(".*.partial"):
            partial.unlink()
        self._shards.clear()
        self._only_in_draft.clear()

    def _files(self) -> list[tuple[range, bool]]:
        """Each file's runs, and whether those are kept."""
        names = (re.fullmatch(r"(runs|sums)-(\d+)-(\d+)\.npz", x.name) for x in self.path.glob("*"))
        return [(range(int(x[2]), int(x[3]) + 1), x[1] == "runs") for x in names if x]

    def _file(self, runs: range, is_kept: bool) -> Path:
        return self.path / f"{'runs' if is_kept else 'sums'}-{runs.start}-{runs[-1]}.npz"


def _earlier_result(
    folder: Folder, study: Study, wanted: range, overwrite: bool
) -> xr.Dataset | None:
    """The folder's result, if it is intact and holds the first of the runs that are wanted."""
    file = folder.path / RESULT
    if not file.exists():
        return None
    try:
        with open_result(file) as stored:
            _check_fit(stored, study, wanted, file)
            deque(stored_shards(stored), maxlen=0)
    except DamagedError:
        warnings.warn(f"{file} is damaged, and is computed again", stacklevel=2)
        return None
    except InputError:
        if not overwrite:
            raise
        return None
    return open_verified(file)


def _check_fit(stored: xr.Dataset, study: Study, wanted: range, file: Path) -> None:
    """Refuse a stored result that is not the beginning of the study's."""
    experiment, basis = study.experiment, Basis.of(details_of(stored))
    fits = (
        stored.attrs["digest"] == study.digest
        and basis.gril_jax == gril_jax.__version__
        and np.array_equal(stored["run"], wanted.start + np.arange(stored.sizes["run"]))
        and stored["agent"].to_numpy().tolist() == list(experiment.agents)
        and stored["truth"].to_numpy().tolist() == list(experiment.truth_names)
        and np.array_equal(stored["t"], experiment.checkpoints)
        and {*metrics_of(stored), "member"} == {*study.columns, "member"} <= set(stored)
    )
    if not fits:
        raise InputError(
            f"{file} is a selection of this experiment, or from another version of gril_jax, so it "
            "cannot be extended; choose another folder, or replace it with --overwrite"
        )
    adds = Sample(stored).runs < len(wanted) or stored["run"][-1] < min(study.kept, wanted.stop) - 1
    if adds and (unlike := basis.difference(study.basis)):
        raise _cannot_go_on(file, unlike)


def _cannot_go_on(stored: Path, unlike: str) -> InputError:
    return InputError(
        f"the runs in {stored} and those that would be added are made with {unlike}. To start "
        "afresh, choose another folder, or give --overwrite"
    )


def check_disk(out: Path, size: int) -> None:
    """Refuse a result of `size` bytes that cannot fit.

    Its shards may be on the disk already. A draft that a kill has left there will be deleted.
    """
    free = shutil.disk_usage(next(x for x in (out, *out.absolute().parents) if x.exists())).free
    free += sum(draft.stat().st_size for draft in out.glob(f"{WORK}/*/{_DRAFT}"))
    if size > free:
        raise InputError(
            f"the result would need {format_bytes(size)} in {out}, and {format_bytes(free)} is "
            "free; set keep_runs, or use fewer checkpoints"
        )
