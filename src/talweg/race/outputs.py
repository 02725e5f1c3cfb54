"""The files that a race writes."""

import itertools
import json
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase

from talweg.race.entrants import RECIPE_SUFFIXES
from talweg.race.figures import plot, plot_samples
from talweg.race.results import Result


class Outputs:
    """Paths that are checked before the race, so that its result cannot be lost after it.

    The plot and the recipe have default names, which give way to an input. An earlier winner may
    have cost hours of tuning, so the recipe's default name gives way to any file.
    """

    def __init__(
        self,
        inputs: Iterable[Path],
        *,
        plot: Path | None,
        recipe: Path | None,
        json: Path | None,
        samples: bool,
    ) -> None:
        self._taken = {_identity(path): "an input" for path in inputs}
        self._json = json and self._claim(json, "the JSON")
        self._recipe = self._claim(
            recipe or _spare(Path("race-winner.yaml"), lambda p: p.exists() or self._is_taken(p)),
            "the recipe",
            RECIPE_SUFFIXES,
        )
        pictures = [f".{suffix}" for suffix in FigureCanvasBase.get_supported_filetypes()]
        plot = plot or _spare(Path("race.png"), self._is_taken)
        self._plot = self._claim(plot, "the plot", pictures)
        sheet = _spare(plot.with_stem(f"{plot.stem}-samples"), self._is_taken)
        self._samples = self._claim(sheet, "the samples") if samples else None

    def write(self, result: Result) -> Iterator[str]:
        """Write whatever the result has, and describe each file."""
        if self._json:
            self._json.write_text(json.dumps(result.to_dict(), indent=2, allow_nan=False) + "\n")
            yield f"Figures: {self._json}"
        if (best := result.best) and best.recipe and not result.interrupted:
            best.recipe.save(self._recipe)
            yield f"Recipe of {best.name}: {self._recipe}"
        if result.runs:
            plot(result, self._plot)
            yield f"Plot: {self._plot}"
        if self._samples and any(run.samples is not None for run in result.runs):
            plot_samples(result, self._samples)
            yield f"Samples: {self._samples}"

    def _is_taken(self, path: Path) -> bool:
        return _identity(path) in self._taken

    def _claim(self, path: Path, what: str, suffixes: Collection[str] = ()) -> Path:
        if problem := self._problem(path, suffixes):
            raise ValueError(f"cannot write {what} to {path}: {problem}")
        self._taken[_identity(path)] = f"the file for {what}"
        return path

    def _problem(self, path: Path, suffixes: Collection[str]) -> str | None:
        if self._is_taken(path):
            return f"it is {self._taken[_identity(path)]}"
        if path.is_dir():
            return "it is a folder"
        if suffixes and path.suffix.lower() not in suffixes:
            return f"its name must end in one of {', '.join(suffixes)}"
        if not path.parent.is_dir():
            return f"there is no folder {path.parent}"
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            return "permission denied"
        return None


def _identity(path: Path) -> object:
    """The same for all the names of a file, links included."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()


def _spare(path: Path, is_taken: Callable[[Path], bool]) -> Path:
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not is_taken(name))
