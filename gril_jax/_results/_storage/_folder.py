"""Result folders: who may write to one, and how a result gets there whole or not at all.

A folder's *identity* says what it holds: an experiment's digest, and any part. Its *manifest*,
gril.json, has the identity and the names of the files that gril wrote. No other file is replaced.
"""

import functools
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
import xarray as xr

import gril_jax
from gril_jax._base._checks import PYTHON_OBJECT
from gril_jax._base._columns import Column
from gril_jax._base._errors import InputError
from gril_jax._base._files import atomic, flush
from gril_jax._results import _dataset
from gril_jax._results._dataset import OPAQUE
from gril_jax._results._joining import as_cell
from gril_jax._results._statistics._sample import Sample
from gril_jax._results._statistics._summary import summary_of, usual_differences
from gril_jax._results._storage import _netcdf, _sweeps, _text
from gril_jax._results._storage._locking import locked
from gril_jax._results._storage._netcdf import RESULT, SWEEP

Drawing: TypeAlias = Callable[[xr.Dataset, pd.DataFrame], dict[str, Any]]  # figures, by name

_MANIFEST = "gril.json"
WORK = "unfinished"  # the subfolder for shards, and for files that are still being written
_READY = f"{WORK}/ready"  # whole files that are on their way into the folder
_NAMES = (RESULT, "summary.csv", "differences.csv", "experiment.toml", "environments.npz")
OPAQUE_CAUSE = (
    "Its code calls the host, as jax.pure_callback and jax.debug.print do, or a compiled library, "
    "so gril cannot tell that it computes the same as before, and cannot resume, extend or merge it"
)


def file_names(columns: Iterable[Column]) -> list[str]:
    """The files of a result folder whose metrics have these columns."""
    return [*_NAMES, *(f"{name}.png" for name in _dataset.figure_names(columns))]


def save(result: Any, out: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a result or a sweep as `gril run --out` does, or a trace as `gril trace --out` does.

    A folder that holds another experiment, or more of this one, is refused unless `overwrite`.
    The plan of a `planning.Solution` goes to one file: .csv, .npz, or pomdp-solve's .alpha.
    """
    out = Path(out)
    if isinstance(result, tuple) and hasattr(result, "alphas"):  # importing Solution would load JAX
        _text.write_solution(result, out, overwrite)
    elif _dataset.is_trace(result):
        commit_trace(out, result.attrs["digest"], lambda: result, overwrite=overwrite)
    elif _dataset.is_sweep(result):
        _save_sweep(result, out, overwrite)
    else:
        _save_result(_dataset.checked(result), out, overwrite)


def _save_result(result: xr.Dataset, out: Path, overwrite: bool) -> pd.DataFrame:
    sample = Sample(result)

    def write(path: Path) -> Sample:
        _netcdf.write_netcdf(result if sample.sums else _dataset.without_sums(result), path)
        return sample

    return commit_result(out, result, write, sample.runs, overwrite=overwrite)


def _save_sweep(sweep: xr.Dataset, out: Path, overwrite: bool) -> None:
    results = {}
    for values, result in _dataset.points_of(sweep, whole=True):
        cells = {_dataset.key_of(key): as_cell(x) for key, x in values.items()}
        point = _sweeps.point_of(cells, result.attrs["digest"])
        results[point.folder] = point, result
    if len(results) < sweep[_dataset.POINT].size:
        raise InputError("some points of the sweep have no runs in this selection; leave them out")
    points = [point for point, _ in results.values()]
    lists = {key: list(dict.fromkeys(x.values[key] for x in points)) for key in points[0].values}
    identity = hashlib.sha256(json.dumps(list(results)).encode()).hexdigest()
    saved = ((x, _save_result(own, out / x.folder, overwrite)) for x, own in results.values())
    experiment = {PYTHON_OBJECT: "sweep", "sweep": lists}  # only each point's own file can be run
    commit_sweep(out, identity, experiment, saved, lambda _: points, overwrite, plots=True)


def commit_result(
    out: Path,
    outline: xr.Dataset,
    write: Callable[[Path], Sample],
    runs: int,
    *,
    overwrite: bool,
    plots: bool = True,
) -> pd.DataFrame:
    """Claim `out`, and publish there the result.nc that `write` makes. Returns its summary.

    It counts so many `runs`, of which it keeps those of `outline`.
    """
    with claim(out, outline.attrs["digest"], overwrite=overwrite) as folder:
        if not overwrite and (out / RESULT).exists():
            with _netcdf.open_result(out) as stored:
                sizes = _dataset.without_sums(stored).sizes.items()
                if runs < Sample(stored).runs or any(
                    n > outline.sizes.get(axis, 0) for axis, n in sizes
                ):
                    raise occupied(out, "more of this experiment")
        return folder.publish(write, plots=plots)


def commit_sweep(
    out: Path,
    identity: str,
    experiment: dict[str, Any],
    results: Iterable[tuple[_sweeps.Point, pd.DataFrame]],
    expected: Callable[[_sweeps.StoredSweep], list[_sweeps.Point]],
    overwrite: bool,
    plots: bool,
) -> None:
    """Claim `out`, let `results` store each point and give its summary, and publish the sweep.

    If `out` holds a sweep already, `expected` gives the points that it must agree with.
    """
    with claim(out, identity, overwrite=overwrite, names=_sweeps.NAMES) as folder:
        if not overwrite and (out / SWEEP).exists():
            stored = _sweeps.read_sweep(out)
            if _sweeps.conflict(stored.points, expected(stored)):
                raise occupied(out, "this sweep, as it was before a file that it reads changed")
        points, summaries = zip(*results, strict=True)
        sweep = _sweeps.StoredSweep(list(points), experiment, identity)
        with folder.staged() as stage:
            _sweeps.write_sweep(sweep, list(summaries), out, stage, plots=plots)


def commit_trace(
    out: Path, digest: str, compute: Callable[[], xr.Dataset], *, overwrite: bool
) -> xr.Dataset:
    """Claim `out`, and write a trace there."""
    from matplotlib.figure import Figure  # slow to import

    from gril_jax._results._figures._traces import draw_trace, tabulate

    names = "trace.csv", "trace.png"
    with claim(out, f"trace of {digest}", overwrite=overwrite, names=names) as folder:
        trace = compute()
        with folder.staged() as stage:
            _text.write_csv(tabulate(trace), stage / "trace.csv")
            draw_trace(Figure(), trace).savefig(stage / "trace.png", dpi=150)
    return trace


@functools.cache
def load_drawing() -> Future[Drawing]:
    """Start to load what draws a result's figures, in another thread.

    That keeps Python busy for half a second, so it is best done while the kernels run.
    """

    def load() -> Drawing:
        from gril_jax._results._figures import _plots

        _plots.warm_up()
        return _plots.standard_figures

    return ThreadPoolExecutor(1).submit(load)


class Folder:
    """A folder that this process alone may write to."""

    def __init__(
        self, path: Path, identity: str, written: list[str], check_lock: Callable[[], None]
    ) -> None:
        self.path, self.identity, self._written = path, identity, written
        self.check_lock = check_lock
        name = hashlib.sha256(f"{identity} {gril_jax.__version__}".encode()).hexdigest()
        self.shard_folder = path / WORK / name[:16]

    def publish(self, write: Callable[[Path], Sample], *, plots: bool = True) -> pd.DataFrame:
        """Make the folder's files from the result.nc that `write` writes. Returns the summary."""
        with self.staged() as stage, ThreadPoolExecutor(1) as spare:
            drawing = load_drawing() if plots else None
            sample = write(stage / RESULT)
            flushing = spare.submit(flush, stage / RESULT)
            result, summary = sample.result, summary_of(sample)
            _text.write_csv(summary, stage / "summary.csv")
            parts = (
                _dataset.experiment_of(result),
                _dataset.arrays_of(result),
                _dataset.sources_of(result),
            )
            _text.write_experiment(stage / "experiment.toml", *parts)
            if result.sizes["agent"] > 1:
                _text.write_csv(usual_differences(sample), stage / "differences.csv")
            if drawing:
                _text.write_figures(drawing.result()(result, summary), stage)
            flushing.result()
        return summary

    def add(self, name: str, write: Callable[[Path], None]) -> None:
        """Add a file to those that gril wrote. The next `staged` removes it with the others."""
        self._record([*sorted(set(self._written) - {WORK, name}), name])
        with atomic(self.path / name) as partial:
            write(partial)

    def tidy(self) -> None:
        """Remove other experiments' shards, and the folders of unfinished work that are empty."""
        for place in (self.path / WORK).glob("*"):
            if place != self.shard_folder:
                shutil.rmtree(place, ignore_errors=True)
        for place in (self.shard_folder, self.path / WORK):
            with suppress(OSError):
                place.rmdir()

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields a folder to write to. Its files then take the place of all that gril wrote before.

        Each file is replaced in one step, so none is ever absent or partly written. Once they are
        all on the disk the change is sure: if this process dies, the next one completes it.
        """
        self.check_lock()
        stage = self.path / WORK / "stage"
        shutil.rmtree(stage, ignore_errors=True)
        stage.mkdir(parents=True)
        try:
            yield stage
            self.check_lock()
            names = sorted(file.name for file in stage.iterdir())
            _refuse_foreign_files(self.path, names, self._written)
            (stage / _MANIFEST).write_text(self._listing(names))
            for file in stage.iterdir():
                flush(file)
            try:
                stage.rename(self.path / _READY)
                _move_in(self.path)
            except KeyboardInterrupt:
                _move_in(self.path)
                raise
            self._written = [*names, WORK]
        finally:
            shutil.rmtree(stage, ignore_errors=True)
        self.tidy()

    def _listing(self, names: list[str]) -> str:
        return json.dumps({"digest": self.identity, "files": [*names, WORK]})

    def _record(self, names: list[str]) -> None:
        self._written = [*names, WORK]
        with atomic(self.path / _MANIFEST) as partial:
            partial.write_text(self._listing(names))


@contextmanager
def claim(
    path: Path, identity: str, *, overwrite: bool, names: Sequence[str] = _NAMES
) -> Iterator[Folder]:
    """Lock a folder for what has this `identity`, before any long work. Nothing is removed yet.

    `names` are the files that will be written. Only runs may take the place of runs.
    """
    with locked(path) as check_lock:
        _move_in(path)
        owner, written = _manifest(path) or _recovered_manifest(path, names)
        folder = Folder(path, identity, written, check_lock)
        other_work = any(place != folder.shard_folder for place in (path / WORK).glob("*"))
        in_use = set(written) - {WORK} or other_work
        is_another = in_use and owner != identity
        has_runs = _holds_result(path) or any((path / WORK).glob("[0-9a-f]*/*.npz"))
        if is_another and has_runs and not {RESULT, SWEEP} & set(names):
            raise InputError(
                f"{path} holds the runs of a study, which this would replace; choose another "
                f"folder, such as {path / 'more'}"
            )
        if is_another and not overwrite:
            if owner and is_opaque(identity):
                raise occupied(path, f"another experiment, or this one. {OPAQUE_CAUSE}")
            raise occupied(path, "another experiment" if owner else f"a damaged {_MANIFEST}")
        _refuse_foreign_files(path, [*names, WORK], written)
        if not in_use or (owner == identity and not _manifest(path)):
            folder._record(sorted(set(written) - {WORK}))
        yield folder


def _holds_result(path: Path) -> bool:
    return (path / RESULT).exists() or (path / SWEEP).exists()


def identity_of(digest: str, part: Sequence[int] | None, runs: int | None = None) -> str:
    """A part's identity includes the experiment's `runs`, which decide the runs in the part."""
    if not part:
        return digest
    return f"{digest} part {part[0]}/{part[1]}" + (f" of {runs} runs" if runs else "")


def digest_in(identity: str) -> str:
    return identity.partition(" ")[0]


def is_opaque(identity: str) -> bool:
    return digest_in(identity).endswith(OPAQUE)


def occupied(path: Path, what: str) -> InputError:
    return InputError(
        f"{path} holds {what}; choose another folder, or replace what is there with --overwrite "
        "(in Python, overwrite=True)"
    )


def _move_in(path: Path) -> None:
    """Put the files that are ready in their places. It can stop anywhere, and be called again."""
    ready = path / _READY
    if (ready / _MANIFEST).exists():
        names = json.loads((ready / _MANIFEST).read_bytes())["files"]
        for file in sorted(ready.iterdir(), key=lambda file: file.name != RESULT):
            if file.name != _MANIFEST:
                file.replace(path / file.name)
        for name in set((_manifest(path) or (None, []))[1]) - set(names):
            (path / name).unlink()
        (ready / _MANIFEST).replace(path / _MANIFEST)
    with suppress(FileNotFoundError, NotADirectoryError):
        ready.rmdir()


def identity_in(path: Path) -> str | None:
    return (_manifest(path) or _recovered_manifest(path, ()))[0]


def _manifest(path: Path) -> tuple[str | None, list[str]] | None:
    """The folder's identity and gril's files in it, or None if gril.json is damaged."""
    text = b""
    try:
        manifest = json.loads(text := (path / _MANIFEST).read_bytes())
        here = {file.name for file in path.iterdir()} | {WORK}
        return manifest["digest"], [name for name in manifest["files"] if name in here]
    except FileNotFoundError:
        return None, []
    except (ValueError, KeyError, TypeError, IsADirectoryError) as error:
        begins_as_ours = b'{"digest": "'.startswith(text.strip(b"\0")[:12])
        if isinstance(error, ValueError) and (begins_as_ours or _holds_result(path)):
            return None
        raise InputError(f"{path / _MANIFEST} is not gril's; choose another folder") from None


def _recovered_manifest(path: Path, names: Sequence[str]) -> tuple[str | None, list[str]]:
    """Rebuild a damaged manifest from the result. Files with gril's names count as gril's."""
    identity, names = None, [*names, "report.html"]
    with suppress(InputError, ValueError, KeyError):
        if (path / SWEEP).exists():
            identity = _sweeps.read_sweep(path).identity
            names += [file.name for file in path.glob("*_by_[0-9]*.png")]
        else:
            with _netcdf.open_result(path) as result:
                experiment, part = (
                    _dataset.experiment_of(result),
                    _dataset.details_of(result).get("part"),
                )
                identity = identity_of(result.attrs["digest"], part, experiment["runs"])
                names += [
                    *file_names(_dataset.columns_of(result).values()),
                    *_dataset.sources_of(result),
                ]
                names += ["truths.npz"] * ("truths" in experiment)
    found = [name for name in dict.fromkeys(names) if (path / name).is_file()]
    return identity, [*found, WORK]


def _refuse_foreign_files(path: Path, names: list[str], written: list[str]) -> None:
    for name in names:
        if name not in written and os.path.lexists(path / name):
            raise InputError(
                f"{path / name} was not written by gril, and is never replaced; "
                "move it, or choose another folder"
            )
