"""Messages and tables. Users' text is never read as markup or control codes."""

import sys
from collections.abc import Iterable, Sequence


def printable(text: object) -> str:
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


def print_table(rows: Iterable[Sequence[object]], *, left: int = 1) -> None:
    """Aligned columns that never wrap or lose digits. The first `left` are text."""
    from rich.cells import cell_len

    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        pairs = enumerate(zip(row, gaps, strict=True))
        print(
            "  ".join(cell + gap if i < left else gap + cell for i, (cell, gap) in pairs).rstrip()
        )


def listed(facts: dict[str, object]) -> str:
    from gril_jax.planning._plan import Planner

    def text(fact: object) -> object:
        if isinstance(fact, Planner):
            return "certified when it runs"
        return f"{fact:.3g}" if isinstance(fact, float) else fact

    return "; ".join(f"{key.replace('_', ' ')}: {text(fact)}" for key, fact in facts.items())
