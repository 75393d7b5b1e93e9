"""Bring what earlier versions stored up to the present layout, as it is opened.

No file is changed, and no other module needs to know what an earlier version left out.
"""

from collections.abc import Collection
from typing import Any

# Versions 0.1 and 0.2 stored a notice as a sentence alone. These words of theirs show its kind.
_KIND_BY_WORDS = {
    "the optimum is known only to within": "loose_optimum",
    "too rare for this study to meet": "rare_outcomes",
    "of its runs refuted every member": "refuted",
    "of its runs the particles collapsed": "collapsed",
    "its mean is only a lower bound": "unfinished",
    "is the discount's own": "discount_regret",
}


def migrated_details(details: dict[str, Any], variables: Collection[Any]) -> dict[str, Any]:
    """A result's `details`, with every key that the present version writes."""
    missing: dict[str, Any] = {
        "recoverable": None,
        "informed": None,
        "rare": None,
        "kernels": {},
        "searched": [],
        "family": None,
        "know_truth": [],
        "deterministic": [],
        "possible_truths": details["class"]["members"],
    }
    if "notice_records" not in details:
        missing["notice_records"] = [_record(x, details["agents"]) for x in details["notices"]]
    if "metrics" not in details:  # version 0.1 had only built-in ones
        from gril_jax.metrics._registry import COLUMNS  # slow to import

        missing["metrics"] = [x._asdict() for name, x in COLUMNS.items() if name in variables]
    return missing | details


def migrated_sweep(index: dict[str, Any]) -> dict[str, Any]:
    """The contents of sweep.json. Version 0.1 did not repeat the folder's identity there."""
    return {"mark": None} | index


def _record(sentence: str, agents: Collection[str]) -> dict[str, str | None]:
    agent = max((x for x in agents if sentence.startswith(f"agents.{x}: ")), key=len, default=None)
    text = sentence if agent is None else sentence.removeprefix(f"agents.{agent}: ")
    kind = next((kind for words, kind in _KIND_BY_WORDS.items() if words in text), "unknown")
    return {"kind": kind, "text": text, "agent": agent}
