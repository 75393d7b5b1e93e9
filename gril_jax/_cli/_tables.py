"""The tables that end a run."""

from pathlib import Path

import pandas as pd
import xarray as xr

from gril_jax._cli._terminal import listed, print_table, printable
from gril_jax._core._columns import Column
from gril_jax._results import _tables
from gril_jax._results._dataset import details_of
from gril_jax._results._points import columns_in
from gril_jax._results._statistics._differences import compare
from gril_jax._results._statistics._growth import regret_exponents
from gril_jax._results._statistics._rounding import marked_interval
from gril_jax._results._statistics._summary import only_metric
from gril_jax._results._storage._netcdf import open_result


def print_result(summary: pd.DataFrame, out: Path) -> None:
    with open_result(out) as result:
        _print_means(_tables.last_rows(summary), columns_in(result))
        _print_differences(result)
        if result.sizes["truth"] == 1 and (rows := regret_exponents(result)):
            print("\nGrowth exponent of the regret, over the last tenfold of steps")
            print_table([agent, text] for agent, _, text in rows)


def _print_means(last: pd.DataFrame, columns: dict[str, Column]) -> None:
    last = _tables.worst_case_if_many(last, _tables.printed(last, columns))
    metrics = _tables.printed(last, columns)
    table = _tables.wide(last, ["agent", "truth"], metrics)
    print(_tables.caption(last))
    print_table([["agent", "truth", *metrics], *table.rows], left=table.labels)
    if table.has_doubts:
        print(_tables.DOUBT)


def _print_differences(result: xr.Dataset) -> None:
    """Each agent's last regret less the first agent's, and how each planned."""
    if result.sizes["agent"] > 1 and result.sizes["truth"] == 1:
        first = result["agent"].to_numpy()[0]
        metric = "regret" if "regret" in result else "total_reward"
        rows = compare(only_metric(result, Column(metric)).isel(t=[-1]), first).to_dict("records")
        print(
            printable(f"\n{metric.replace('_', ' ').capitalize()} less that of {first}, run by run")
        )
        print_table([x["agent"], marked_interval(x)] for x in rows)
    for agent, notes in details_of(result)["agents"].items():
        if "planner" in notes:
            print(printable(f"{agent}: {listed(notes)}"))
