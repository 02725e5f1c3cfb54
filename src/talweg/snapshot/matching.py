"""Finds where in a snapshot each of an optimiser's parameters is, by their names."""

import string
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import TypeAlias

from talweg.snapshot import habits, renaming
from talweg.snapshot.pieces import Matches, Piece
from talweg.snapshot.records import Record
from talweg.snapshot.renaming import Names

_Naming: TypeAlias = Sequence[Sequence[str]]
"""For each parameter of one side, its names."""


def match(sources: Sequence[Record], targets: Sequence[Record], names: Names) -> Matches:
    """Pair the snapshot's parameters, under the user's new `names`, with the optimiser's."""
    changes = renaming.changes(names, [name for source in sources for name in source.names])
    theirs = [tuple(changes.get(name, name) for name in source.names) for source in sources]
    ours = [target.names for target in targets]
    as_named = _by_names(Matches(sources, targets), theirs, ours)
    as_they_stand = all(changes.get(source.name) == source.name for source in sources)
    if as_they_stand or not (_is_keras(sources) or _is_keras(targets)):
        return as_named
    # What the user has paired by name is settled. The rest is read again, with Keras' other names.
    given = {i for i, source in enumerate(sources) if changes.keys() & source.names}
    kept = {target: source for target, source in as_named.pairs.items() if source.record in given}
    theirs = [theirs[i] if i in given else x.renumbered or x.names for i, x in enumerate(sources)]
    ours = [target.renumbered or target.names for target in targets]
    return _settled(as_named, _by_names(Matches(sources, targets, kept), theirs, ours), kept)


def _by_names(found: Matches, theirs: _Naming, ours: _Naming) -> Matches:
    """Pair equal names first, and then those that differ only by a framework's habits."""
    for most in (1, None):  # a tied parameter's first name goes before its others
        found = found.extended(_verbatim(theirs, most), _verbatim(ours, most), whole_only=True)
    roots = _roots(found.sources, theirs) | _roots(found.targets, ours)
    a, b = habits.spelling(theirs, roots), habits.spelling(ours, roots)
    best = found.extended(a, b)
    if best.is_complete():
        return best
    # One model may be inside a wrapper that the other lacks. A few names could fit so by chance, so
    # this counts only if it accounts for all of the snapshot.
    inside = [(x, b) for x in habits.unwrapped(a)] + [(a, x) for x in habits.unwrapped(b)]
    others = (found.extended(*spellings) for spellings in inside)
    return max([best, *(x for x in others if x.uses_all())], key=_reach)


def _verbatim(naming: _Naming, most: int | None) -> habits.Spelling:
    return [[(name,) for name in names[:most]] for names in naming]


def _reach(found: Matches) -> int:
    """How many names have met their like. An ambiguous one has, and must not be passed over."""
    return len(found.pairs) + len(found.ambiguous)


# Keras numbers its layers across a whole process, so "dense_1" may be a model's first layer or its
# second. Each of its records also has its names with the layers counted from the first.


def _is_keras(records: Sequence[Record]) -> bool:
    return any(record.renumbered for record in records)


def _roots(records: Sequence[Record], naming: _Naming) -> set[str]:
    return habits.model_names(naming) if _is_keras(records) else set()


def _settled(as_named: Matches, renumbered: Matches, given: Collection[Piece]) -> Matches:
    """Choose between the two readings of Keras' numbers, or else say that they are ambiguous."""
    target_of = {source: target for target, source in renumbered.pairs.items()}
    disputed = {
        target: source
        for target, source in as_named.pairs.items()
        if (renumbered.pairs.get(target, source), target_of.get(source, target)) != (source, target)
    }
    are_both_keras = _is_keras(as_named.sources) and _is_keras(as_named.targets)
    is_edited = are_both_keras and _keeps_only_some_numbers(renumbered, given)
    if not disputed:
        return as_named if is_edited else max(as_named, renumbered, key=_reach)
    # The same code, built later in a process: every layer has its like, and in the same order.
    moved = [source for _, source in sorted(renumbered.pairs.items() - as_named.pairs.items())]
    if renumbered.is_complete() and moved == sorted(moved) and not is_edited:
        if are_both_keras:  # or else its first layer has been dropped, and another has been added
            renumbered.shifted = sorted({target.record for target in disputed})
        return renumbered
    # Numbers that another framework has too were chosen, and not counted.
    if as_named.is_complete() and not are_both_keras:
        return as_named
    for target, source in disputed.items():
        rivals = {source, renumbered.pairs.get(target, source)}
        as_named.note_ambiguous(rivals, {target, target_of.get(source, target)})
    return as_named


def _keeps_only_some_numbers(found: Matches, given: Collection[Piece]) -> bool:
    """Building a model again changes all the numbers of a class's layers, or none of them."""
    stays: dict[tuple[str, ...], set[bool]] = defaultdict(set)
    for target, source in found.pairs.items():
        if target in given:
            continue
        theirs, ours = found.sources[source.record], found.targets[target.record]
        counted = theirs.renumbered[-1].split("/")
        parts = (reversed(x.name.split("/")) for x in (theirs, ours))
        for old, new in zip(*parts, strict=False):  # only one may begin with its model's name
            stem = counted.pop().rstrip(string.digits)
            stays[*counted, stem].add(old == new)
    return {True, False} in stays.values()
