"""An import from end to end, but for the writing, which is the driver's."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from talweg._config import WrongType, convert
from talweg._warnings import warn
from talweg.engine.parameters import listed
from talweg.recipe import Recipe
from talweg.snapshot import matching
from talweg.snapshot.contents import Snapshot, recipe_table
from talweg.snapshot.matching import Names
from talweg.snapshot.parameter import ParameterImport
from talweg.snapshot.records import Record
from talweg.snapshot.report import ImportReport

_MOST_LISTED = 40
_LENIENT = "With strict=False, whatever does not fit starts afresh or is left out"


class Transfer:
    """Checks that an optimiser can go on from a snapshot, and then gives what it must write.

    Whatever can be refused is refused here, before the driver has written anything.

    Args:
        framework: The optimiser's.
        targets: A record for each of its parameters.
        run_keys: The keys of its slots of the whole run.
        recipe: Its recipe, where that is known.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        framework: str,
        targets: Sequence[Record],
        *,
        run_keys: Collection[str] = (),
        recipe: Recipe | None = None,
        names: Names,
        strict: bool,
    ) -> None:
        contents, strict = snapshot._contents, convert(strict, bool, "strict")
        sources = contents.records
        in_keras = contents.framework == "keras", framework == "keras"
        matches = matching.match(sources, targets, names, in_keras)
        pairs, used = matches.by_target(), matches.used()
        unused = [x.name for i, x in enumerate(sources) if i not in used]
        unmatched = [x.name for i, x in enumerate(targets) if i not in pairs]
        if matches.ambiguous or ((unused or unmatched) and (strict or not pairs)):
            raise _name_error(matches.ambiguous, unmatched, unused)

        self._imports = {
            i: ParameterImport(snapshot, targets[i], x) for i, x in sorted(pairs.items())
        }
        named = {targets[i].name: x for i, x in self._imports.items()}
        misfits = {name: x.misfit for name, x in named.items() if x.misfit}
        losses = _losses(named, contents.is_native)
        losses += [f"the run's {x!r} is left out" for x in contents.run if x not in run_keys]
        losses += [f"the run's {x!r} starts anew" for x in run_keys if x not in contents.run]
        if strict and (misfits or losses):
            raise _misfit_error(misfits, losses)
        snapshot._tensors.verify()

        notes = [*losses, *_remarks(named)]
        if recipe and recipe_table(recipe) == contents.recipe:
            notes += _changed_rate(
                [(targets[i], sources[x[0][1].record]) for i, x in pairs.items()]
            )
        self.counters = contents.counters
        self.counts = [self._imports[i].count if i in pairs else 0 for i in range(len(targets))]
        self.run = {key: x for key, x in contents.run.items() if key in run_keys}
        fresh = dict.fromkeys(unmatched, "the snapshot does not have it") | misfits
        kept = tuple(name for name in named if name not in misfits)
        self.report = ImportReport(kept, fresh, tuple(unused), tuple(notes))
        for note in notes:  # now, since a warning may be turned into an error
            warn(f"import_state: {note}")

    def keys(self, index: int) -> list[str]:
        """Those of a target's arrays that the snapshot gives. The others start as in a new run."""
        return self._imports[index].keys if index in self._imports else []

    def arrays(self, index: int) -> Iterator[tuple[str, np.ndarray]]:
        """Each of those with its values, in the target's own axes."""
        for key in self.keys(index):
            yield key, self._imports[index].array(key)


def check_snapshot(snapshot: object) -> None:
    if not isinstance(snapshot, Snapshot):
        raise WrongType(
            "import_state takes a talweg.Snapshot, from export_state or Snapshot.load, and got a "
            + type(snapshot).__name__
        )


def _losses(imports: dict[str, ParameterImport], is_native: bool) -> list[str]:
    """The masks and averages that do not travel. A framework's own optimiser never had any."""
    found: dict[str, list[str]] = defaultdict(list)
    for name, x in imports.items():
        for what in () if x.wrong_shape else x.dropped():
            found[f"the {what} of {{}} is left out"].append(name)
        for what in () if x.wrong_shape or is_native else x.lacking():
            found[f"the {what} of {{}} starts anew"].append(name)
    return [text.format(listed(names)) for text, names in found.items() if "carry" not in text]


def _remarks(imports: dict[str, ParameterImport]) -> Iterator[str]:
    """What changes too little to refuse an import for it."""
    remarks = {
        "the Kahan carry of {} is left out": lambda x: "Kahan carry" in x.dropped(),
        "the average of {} starts anew with its rule": lambda x: x.restarts_average,
        "the second moment of {} is factored along other axes here": lambda x: x.is_refactored,
    }
    for text, holds in remarks.items():
        if names := [name for name, x in imports.items() if holds(x)]:
            yield text.format(listed(names))


def _changed_rate(pairs: Sequence[tuple[Record, Record]]) -> list[str]:
    """Under one recipe, the rates differ only if a group, a scheduler or a callback has set one."""
    return [
        f"{target.name} would have taken its next step at a rate of {source.rate:.6g}, and now "
        f"takes it at {target.rate:.6g}; a rate that was set outside the recipe does not travel"
        for target, source in pairs
        if target.rate is not None
        and source.rate is not None
        and not math.isclose(target.rate, source.rate, rel_tol=1e-4)
    ][:1]


def _name_error(ambiguous: list[str], unmatched: list[str], unused: list[str]) -> ValueError:
    lines = ["The names in the snapshot and in the optimiser do not match, so nothing was changed."]
    lists = {"Ambiguous": ambiguous}
    if not ambiguous:
        lists = {"Only in the optimiser": unmatched, "Only in the snapshot": unused}
    for title, items in lists.items():
        lines += [f"{title}:", *_itemised(items)] if items else []
    lines.append("names= maps the snapshot's names to the optimiser's.")
    if "param0" in (*unmatched, *unused):
        lines.append("A torch optimiser knows its parameters' names only if it is given the model.")
    return ValueError("\n".join(lines))


def _misfit_error(misfits: dict[str, str], losses: list[str]) -> ValueError:
    items = [f"{name}: {reason}" for name, reason in misfits.items()] + losses
    head = "The snapshot does not fit the optimiser, so nothing was changed."
    return ValueError("\n".join([head, *_itemised(items), f"{_LENIENT}."]))


def _itemised(items: list[str]) -> list[str]:
    rest = [f"and {len(items) - _MOST_LISTED} more"] * (len(items) > _MOST_LISTED)
    return [f"  {item}" for item in (*items[:_MOST_LISTED], *rest)]
