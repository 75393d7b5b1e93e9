"""The tables that end a run."""

from pathlib import Path
from typing import Any

from gril_jax._cli._terminal import listed, plain, print_table
from gril_jax._results._dataset import Variable, details_of, series_of
from gril_jax._results._statistics._summary import compare, interval, intervals
from gril_jax._results._storage._netcdf import load


def print_result(summary: Any, out: Path) -> None:
    with load(out) as result:
        _print_summary(summary, series_of(result))
        _print_differences(result)


def _print_summary(summary: Any, series: dict[str, Variable]) -> None:
    """The last checkpoint. Of many truths, only the worst case shows."""
    last = summary[summary["t"] == summary["t"].max()]
    if last["truth"].nunique() > 9:
        last = last[last["truth"] == "worst"]
    shown = [name for name, x in series.items() if x.column.printed]
    metrics = [metric for metric in shown if (last["metric"] == metric).any()]
    rows = [["agent", "truth", *metrics]]
    for (agent, truth), group in last.groupby(["agent", "truth"], sort=False):
        cells = intervals(group)
        rows.append([agent, truth, *(cells.get(metric, "") for metric in metrics)])
    print(f"After {last['t'].max():,} steps: means of {last['runs'].max():,} runs [95% interval]")
    print_table(rows, left=2)


def _print_differences(result: Any) -> None:
    """Each agent's last regret less the first agent's, and how each planned."""

    if result.sizes["agent"] > 1 and result.sizes["truth"] == 1:
        first = result["agent"].to_numpy()[0]
        metric = "regret" if "regret" in result else "total_reward"
        rows = compare(result[[metric]].isel(t=[-1]), first).to_dict("records")
        print(plain(f"\n{metric.replace('_', ' ').capitalize()} less that of {first}, run by run"))
        print_table([row["agent"], interval(row["mean"], row["low"], row["high"])] for row in rows)
    for agent, notes in details_of(result)["agents"].items():
        if "planner" in notes:
            print(plain(f"{agent}: {listed(notes)}"))
