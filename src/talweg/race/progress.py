"""The progress bar."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from talweg.race.results import Run, format_loss
from talweg.race.tables import counted, describe_setting


class Bar:
    """Counts runs. It is drawn only between turns, since a drawing thread would be on the clock."""

    def __init__(self, visible: bool) -> None:
        self._console = Console(
            stderr=True, quiet=not visible, markup=False, highlight=False, emoji=False
        )
        self._progress = Progress(
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            disable=not (visible and self._console.is_terminal),
        )
        self._total = 0
        self._task = self._progress.add_task("warming up")

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.stop()

    def expect(self, runs: int) -> None:
        self._total += runs
        self._progress.update(self._task, total=self._total)

    def advance(self, task: str, runs: float) -> None:
        self._progress.update(self._task, advance=runs, description=task, refresh=True)

    def announce(self, run: Run) -> None:
        """Print a line, which also serves as the progress in a log file."""
        figures = {"loss": run.loss, **run.curve[-1].metrics} if run.loss is not None else {}
        outcome = ", ".join(f"{key} {format_loss(x)}" for key, x in figures.items()) or run.status
        self.say(
            f"{run.name} (seed {run.seed}, {describe_setting(run)}): "
            f"{outcome} after {counted(run.steps, 'step')}, {run.seconds:.1f} s"
            + (f": {run.error}" if run.error else "")
        )

    def say(self, line: str) -> None:
        self._console.print(line, style="dim", soft_wrap=True)
