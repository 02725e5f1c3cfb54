"""An import from end to end, but for the writing, which is the driver's."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from talweg._config import WrongType, convert
from talweg._warnings import warn
from talweg.engine.parameters import Hints, listed
from talweg.snapshot import axes, matching, refusals
from talweg.snapshot.contents import Snapshot
from talweg.snapshot.parameter import ParameterImport
from talweg.snapshot.records import Record
from talweg.snapshot.renaming import Names
from talweg.snapshot.report import ImportReport


class Transfer:
    """Checks that an optimiser can go on from a snapshot, and then gives what it must write.

    Whatever can be refused is refused here, before the driver has written anything.

    Args:
        framework: The optimiser's.
        targets: A record for each of its parameters.
        hints: What the user has said of their axes.
        run_keys: The keys of its slots of the whole run.
        frozen: The indices of the targets that the snapshot need not have.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        framework: str,
        targets: Sequence[Record],
        hints: Hints,
        *,
        run_keys: Collection[str] = (),
        frozen: Collection[int] = (),
        names: Names,
        strict: bool,
    ) -> None:
        contents, strict = snapshot._contents, convert(strict, bool, "strict")
        targets = [axes.with_evidence(target, framework, hints) for target in targets]
        in_keras = contents.framework == "keras", framework == "keras"
        matches = matching.match(contents.records, targets, names, in_keras)
        pairs, used = matches.by_target(), matches.used()
        unused = [x.name for i, x in enumerate(contents.records) if i not in used]
        unmatched = [x.name for i, x in enumerate(targets) if i not in pairs and i not in frozen]
        if matches.ambiguous:
            raise refusals.of_ambiguous_names(sorted(matches.ambiguous))
        if (unused or unmatched) and (strict or not pairs):
            raise refusals.of_unmatched_names(unmatched, unused)

        self._imports = {
            index: ParameterImport(snapshot, framework, targets[index], pieces)
            for index, pieces in pairs.items()
        }
        named = {targets[index].name: x for index, x in self._imports.items()}
        misfits = {name: x.misfit for name, x in named.items() if x.misfit}
        losses = _sentences(named, ParameterImport.losses)
        losses += [f"the run's {x!r} is left out" for x in contents.run if x not in run_keys]
        losses += [f"the run's {x!r} starts anew" for x in run_keys if x not in contents.run]
        if strict and (misfits or losses):
            raise refusals.of_misfits(misfits, losses)
        snapshot._tensors.verify()

        notes = losses + _sentences(named, ParameterImport.remarks)
        notes += _changed_rate(named) if strict else []
        fresh = dict.fromkeys(unmatched, "the snapshot does not have it") | misfits
        kept = tuple(name for name in named if name not in misfits)
        self.report = ImportReport(kept, fresh, tuple(unused), tuple(notes))
        self.counters = contents.counters
        self.counts = [self._imports[i].count if i in pairs else 0 for i in range(len(targets))]
        self.run = {key: x for key, x in contents.run.items() if key in run_keys}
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


def _sentences(
    imports: Mapping[str, ParameterImport], templates: Callable[[ParameterImport], Iterable[str]]
) -> list[str]:
    """Each template once, filled with the parameters of which it holds."""
    found: dict[str, list[str]] = defaultdict(list)
    for name, each in imports.items():
        for template in templates(each):
            found[template].append(name)
    return [template.format(listed(names)) for template, names in found.items()]


def _changed_rate(imports: Mapping[str, ParameterImport]) -> list[str]:
    """A scheduler or a callback may have set a rate that the new optimiser knows nothing of."""
    for name, each in imports.items():
        was, now = each.rates
        if was is not None and now is not None and not math.isclose(was, now, rel_tol=1e-4):
            return [
                f"{name} would have taken its next step at a rate of {was:.6g}, and now takes it "
                f"at {now:.6g}, because an optimiser keeps its own rate"
            ]
    return []
