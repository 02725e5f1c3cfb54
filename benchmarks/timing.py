"""Times contestants in turns within one run, so that a noisy machine slows them all alike."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable, Mapping


def interleave(
    contestants: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 15,
    calls: int = 1,
    warm_up: int = 1,
    wait: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """The median milliseconds per call of each contestant.

    A turn is `calls` calls, which should span any periodic work, such as a refresh. The first
    `warm_up` rounds are not counted. `wait` returns once the device has finished.
    """
    times: dict[str, list[float]] = {name: [] for name in contestants}
    gc.collect()
    for _ in range(warm_up + rounds):
        for name, call in contestants.items():
            wait()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            wait()
            times[name].append(1000 * (time.perf_counter() - start) / calls)
    return {name: statistics.median(turns[warm_up:]) for name, turns in times.items()}


def at_most(ratio: float, target: float) -> str:
    return f"{ratio:.2f} (target ≤ {target:g}{'' if ratio <= target else ', MISSED'})"


def at_least(ratio: float, target: float) -> str:
    return f"{ratio:.2f} (target ≥ {target:g}{'' if ratio >= target else ', MISSED'})"


def show(title: str, columns: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Print a table that can be pasted into Markdown. Floats get three significant digits."""
    from rich import box  # here, so that `make gpu` runs without it
    from rich.console import Console
    from rich.table import Table

    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(f"{float(f'{x:.3g}'):g}" if isinstance(x, float) else str(x) for x in row))
    console = Console(width=180, markup=False, highlight=False)
    console.print(title, style="bold")
    console.print(table)
