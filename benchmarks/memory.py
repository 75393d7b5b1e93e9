"""Peak memory of `gril run` as runs get longer and more, and what storing a result costs."""

import tempfile
import time
from pathlib import Path

from common import gril_command, machine, run_example, seconds

import gril_jax as gril
from gril_jax._cli import _terminal
from gril_jax._study._execute import Pool
from gril_jax._study._storing import StoreOptions, store

ONE_AGENT = "agents={thompson={}}"


def report(what: str, measured: tuple[float, float]) -> None:
    print(f"{what:56} {measured[0]:.2f} GB  {measured[1]:.0f} s", flush=True)


def long_runs(folder: Path) -> None:
    """256 members and 4,096 runs."""
    for name, settings in (("geometric", ", gamma=0.95"), ("exp_sqrt", "")):
        for steps in (10**5, 10**6):
            changes = (ONE_AGENT, f'discount={{kind="{name}"{settings}}}', f"steps={steps}")
            report(
                f"{name}, {steps:,} steps",
                run_example("river", folder / f"{name}{steps}", *changes),
            )


def many_runs(folder: Path) -> None:
    changes = (ONE_AGENT, "steps=1000", "runs=1_000_000")
    report(
        "1,000,000 runs of 1,000 steps, with the summary", run_example("river", folder, *changes)
    )
    report("and their report", gril_command("report", folder))


def millions(folder: Path) -> None:
    for runs in 10**6, 10**7:
        changes = ONE_AGENT, "steps=1000", f"runs={runs}", "keep_runs=4096"
        measured = run_example("river", folder / str(runs), *changes)
        report(f"{runs:,} runs of 1,000 steps, of which 4,096 are kept", measured)


def storing(folder: Path) -> None:
    """All the time of writing shards, result and summary that is not compiling or running."""
    _, whole = run_example("river", folder / "whole")
    ((_, study),) = _terminal.read(None, "river", None).studies()
    began = time.perf_counter()
    store(study, folder / "alone", StoreOptions(Pool(), plots=False))
    taken = time.perf_counter() - began
    with gril.load(folder / "alone") as result:
        taken -= seconds(result) + seconds(result, "compile")
    print(f"storing: {taken:.2f} s of the river example's {whole:.1f} s")


if __name__ == "__main__":
    print(machine())
    # A command's peak starts from this process's own, so `storing`, which raises that, comes last.
    for measure in (millions, many_runs, long_runs, storing):
        with tempfile.TemporaryDirectory() as out:
            measure(Path(out))
