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
from talweg.snapshot.masks import NewMasks, Pruning, is_outdated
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
        pruning: What it takes to choose the masks that the snapshot lacks, if the driver knows.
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
        pruning: Pruning | None = None,
        names: Names,
        strict: bool,
    ) -> None:
        contents, strict = snapshot._contents, convert(strict, bool, "strict")
        targets = [axes.with_evidence(target, framework, hints) for target in targets]
        matches = matching.match(contents.records, targets, names)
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
        notes += _about_shifts([targets[i].name for i in matches.shifted])
        pruned = [i for i, target in enumerate(targets) if "mask" in target.keys and snapshot.step]
        are_outdated = pruning and is_outdated(contents.recipe, pruning.prune, snapshot.step)
        maskless = [i for i in pruned if are_outdated or "mask" not in self._offered(i)]
        self._maskless = set(maskless if pruning else ())
        self._new_masks = pruning and NewMasks(pruning, targets, snapshot.step)
        notes += _about_new_masks([targets[i].name for i in maskless], pruning)
        fresh = dict.fromkeys(unmatched, "the snapshot does not have it") | misfits
        kept = tuple(name for name in named if name not in misfits)
        self.report = ImportReport(kept, fresh, tuple(unused), tuple(notes))
        self.counters = contents.counters
        self.counts = [self._imports[i].count if i in pairs else 0 for i in range(len(targets))]
        self.run = {key: x for key, x in contents.run.items() if key in run_keys}
        for note in notes:  # now, since a warning may be turned into an error
            warn(f"import_state: {note}")

    def keys(self, index: int) -> list[str]:
        """Those of a target's arrays that the import gives. The others start as in a new run."""
        return self._given(index) + (["mask"] if index in self._maskless else [])

    def arrays(self, index: int) -> Iterator[tuple[str, np.ndarray]]:
        """Each of those with its values, in the target's own axes."""
        for key in self._given(index):
            yield key, self._imports[index].array(key)
        if self._new_masks and index in self._maskless:
            yield "mask", self._new_masks.of(index)

    def _given(self, index: int) -> list[str]:
        return [key for key in self._offered(index) if key != "mask" or index not in self._maskless]

    def _offered(self, index: int) -> list[str]:
        return self._imports[index].keys if index in self._imports else []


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


def _about_shifts(names: Sequence[str]) -> list[str]:
    note = (
        f"Keras seems to have numbered the same layers anew, so {listed(names)} do not get the "
        "state that has their names. If the layers have changed, pass names=lambda name: name"
    )
    return [note] if names else []


def _about_new_masks(names: Sequence[str], pruning: Pruning | None) -> list[str]:
    if not names:
        return []
    if pruning:
        return [
            f"the masks of {listed(names)} are chosen now, at the sparsity that is due. A tensor "
            "that is all zeros stays free to learn"
        ]
    return [
        f"{listed(names)} will not be pruned until masks are next chosen, which after a ramp's end "
        "is never. With recipe=, JAX's import_state chooses them now"
    ]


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
