"""The files that `talweg race` reads and writes."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from talweg.cli.outputs import PICTURE_SUFFIXES, Outputs
from talweg.race import Result, Workload, plot, plot_samples
from talweg.race.entrants import RECIPE_SUFFIXES
from talweg.race.workload import files_in


def inputs_of(references: Iterable[str], workload: Workload, data: Path | None) -> list[Path]:
    """The data, and the recipes and Python files that the command line names."""
    named = [text.rpartition(":")[0] if ".py:" in text else text for text in references]
    read = workload.files or (files_in(data) if data else ())
    return [*map(Path, filter(os.path.isfile, named)), *map(Path, read)]


class RaceFiles:
    """Claims its paths before the race, and writes to them after it.

    An earlier winner may have cost hours of tuning, so the recipe's default name gives way to any
    file. The pictures' default names give way only to an input.
    """

    def __init__(
        self,
        inputs: Iterable[Path],
        *,
        json: Path | None,
        plot: Path | None,
        recipe: Path | None,
        study: Path | None,
        samples: bool,
    ) -> None:
        outputs = Outputs(inputs)
        self.study = study and outputs.claim(study, "the search")
        self._json = json and outputs.claim(json, "the JSON")
        recipe = recipe or outputs.spare(Path("race-winner.yaml"), keep_old=True)
        self._recipe = outputs.claim(recipe, "the recipe", RECIPE_SUFFIXES)
        plot = plot or outputs.spare(Path("race.png"))
        self._plot = outputs.claim(plot, "the plot", PICTURE_SUFFIXES)
        sheet = outputs.spare(self._plot.with_stem(f"{plot.stem}-samples"))
        self._samples = outputs.claim(sheet, "the samples") if samples else None

    def write(self, result: Result) -> Iterator[str]:
        """Write whatever the result has, and describe each file."""
        if self._json and (result.runs or result.trials):
            self._json.write_text(json.dumps(result.to_dict(), indent=2, allow_nan=False) + "\n")
            yield f"Figures: {self._json}"
        if self.study and result.trials:
            yield f"Search: {self.study}"
        if (best := result.best) and best.recipe and not result.interrupted:
            best.recipe.save(self._recipe)
            yield f"Best recipe ({best.name}): {self._recipe}"
        if result.runs:
            plot(result, self._plot)
            yield f"Plot: {self._plot}"
        if self._samples and any(run.samples is not None for run in result.runs):
            plot_samples(result, self._samples)
            yield f"Samples: {self._samples}"
