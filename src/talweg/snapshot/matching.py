"""Finds where in a snapshot each of an optimiser's parameters is.

Mostly one parameter answers to one. But a stack of layers answers to all its unrolled layers, and
torch's fused attention projection to a query, a key and a value. So it is pieces that are paired.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, product
from typing import NamedTuple

from talweg.snapshot import habits, renaming
from talweg.snapshot.habits import Key, Spelling
from talweg.snapshot.records import Record
from talweg.snapshot.renaming import Names

_WHOLE, _PROJECTIONS, _LAYERS = "whole", "projections", "layers"


class Piece(NamedTuple):
    """Number `position` of the `of` equal pieces that a record is cut into."""

    record: int
    cut: str = _WHOLE
    position: int = 0
    of: int = 1

    def span(self, record: Record) -> range:
        """Its elements, in canonical order."""
        size = record.layout.size // self.of
        return range(self.position * size, (self.position + 1) * size)

    def dims(self, record: Record) -> tuple[int, int, int]:
        batch, outputs, inputs = record.dims
        if self.cut == _LAYERS:
            return batch // self.of, outputs, inputs
        return batch, outputs // self.of, inputs


@dataclass
class Matches:
    """`pairs` has the snapshot's piece for each of the optimiser's that has one."""

    pairs: dict[Piece, Piece] = field(default_factory=dict)
    ambiguous: set[str] = field(default_factory=set)

    def by_target(self) -> dict[int, list[tuple[Piece, Piece]]]:
        """The pairs of each parameter that has all its pieces, in their order."""
        whole, found = _covered(list(self.pairs)), defaultdict(list)
        for target, source in sorted(self.pairs.items()):
            if target.record in whole:
                found[target.record].append((target, source))
        return dict(found)

    def used(self) -> set[int]:
        """The snapshot's parameters that are used in full."""
        return _covered([source for pairs in self.by_target().values() for _, source in pairs])


def match(
    sources: Sequence[Record], targets: Sequence[Record], names: Names, in_keras: tuple[bool, bool]
) -> Matches:
    """Pair equal names, and the rest by the spelling that matches the most.

    `in_keras` says so of the snapshot and of the optimiser.
    """
    best = Matches()
    for theirs, ours in _namings(sources, targets, names, in_keras):
        exact = Matches()
        for aliases in (slice(1), slice(None)):  # a parameter's first name comes first
            offered = _index(sources, _verbatim(theirs, aliases), taken=set(exact.pairs.values()))
            wanted = _index(targets, _verbatim(ours, aliases), taken=set(exact.pairs))
            _pair(exact, offered, wanted, sources, targets)
        roots = {
            x for model in compress((theirs, ours), in_keras) for x in habits.model_names(model)
        }
        for a, b in habits.spellings(theirs, ours, roots):
            found = _match(Matches(dict(exact.pairs)), sources, targets, a, b)
            if (len(found.used()), len(found.by_target())) == (len(sources), len(targets)):
                return found
            best = max(best, found, key=lambda x: len(x.pairs) + len(x.ambiguous))
    return best


def _verbatim(model: Sequence[Sequence[str]], aliases: slice) -> Spelling:
    return [[(name,) for name in names[aliases]] for names in model]


def _namings(
    sources: Sequence[Record], targets: Sequence[Record], names: Names, in_keras: tuple[bool, bool]
) -> Iterator[tuple[list[tuple[str, ...]], list[tuple[str, ...]]]]:
    """The names of both sides after the user's changes: as they are, and as Keras' `renumbered`.

    Between two Keras models only the second means anything, since any process numbers its own way.
    """
    changes = renaming.changes(names, [name for source in sources for name in source.names])
    renamed = [tuple(changes.get(name, name) for name in source.names) for source in sources]
    if not all(in_keras):
        yield renamed, [target.names for target in targets]
    if any(in_keras):
        own = [target.renumbered or target.names for target in targets]
        pairs = zip(targets, own, strict=True)
        paths = [zip(x.name.split("/"), new[0].split("/"), strict=True) for x, new in pairs]
        layers = dict(chain(*paths))

        def anew(source: Record, now: tuple[str, ...]) -> tuple[str, ...]:
            if changes.keys().isdisjoint(source.names):
                return source.renumbered or now
            return tuple(re.sub(r"[^./]+", lambda x: layers.get(x[0], x[0]), name) for name in now)

        yield list(map(anew, sources, renamed)), own


def _match(
    found: Matches,
    sources: Sequence[Record],
    targets: Sequence[Record],
    theirs: Spelling,
    ours: Spelling,
) -> Matches:
    """Pair what is not yet paired: whole parameters first, and then pieces of them.

    A stacked layer's number may belong anywhere in its name. The outermost place is tried first.
    """
    depth = max((len(key) for keys in (*theirs, *ours) for key in keys), default=0)
    cuts = [(_WHOLE, 0), (_PROJECTIONS, 0), *((_LAYERS, at) for at in range(depth + 1))]
    for their_cut, our_cut in product(cuts, cuts):
        if their_cut[0] != our_cut[0] or our_cut[0] == _WHOLE:
            offered = _index(sources, theirs, *their_cut, taken=set(found.pairs.values()))
            wanted = _index(targets, ours, *our_cut, taken=set(found.pairs)) if offered else {}
            _pair(found, offered, wanted, sources, targets)
    return found


def _index(
    records: Sequence[Record],
    spelling: Spelling,
    cut: str = _WHOLE,
    at: int = 0,
    taken: Collection[Piece] = (),
) -> dict[Key, list[Piece]]:
    """The pieces that are still free, by key. A record is only ever cut in one way."""
    index: dict[Key, list[Piece]] = defaultdict(list)
    cut_as = {piece.record: piece.cut for piece in taken}
    for number, (record, keys) in enumerate(zip(records, spelling, strict=True)):
        for key in dict.fromkeys(keys) if cut_as.get(number, cut) == cut else ():
            parts = _keys_of_pieces(record, key, cut, at)
            for position, part in enumerate(parts):
                if (piece := Piece(number, cut, position, len(parts))) not in taken:
                    index[part].append(piece)
    return index


def _keys_of_pieces(record: Record, key: Key, cut: str, at: int) -> list[Key]:
    if cut == _WHOLE:
        return [key]
    if cut == _PROJECTIONS:
        batch, outputs, _ = record.dims
        return habits.projections_of(key) if batch == 1 and not outputs % 3 else []
    layers = record.canonical_shape[0] if "b" in record.layout.axes and at <= len(key) else 0
    return [(*key[:at], str(layer), *key[at:]) for layer in range(layers)]


def _pair(
    found: Matches,
    offered: Mapping[Key, list[Piece]],
    wanted: Mapping[Key, list[Piece]],
    sources: Sequence[Record],
    targets: Sequence[Record],
) -> None:
    """Pair the pieces that answer to each other and to no other."""
    options: dict[Piece, set[Piece]] = defaultdict(set)
    claims: dict[Piece, set[Piece]] = defaultdict(set)
    for target, source in _sharing_a_key(wanted, offered):
        options[target].add(source)
        claims[source].add(target)
    for target, choices in options.items():
        rivals = set().union(*(claims[source] for source in choices))
        if len(choices) == len(rivals) == 1:
            (found.pairs[target],) = choices
            continue
        theirs = ", ".join(sorted({sources[x.record].name for x in choices}))
        ours = ", ".join(sorted({targets[x.record].name for x in rivals}))
        found.ambiguous.add(f"the snapshot's {theirs} could be the optimiser's {ours}")


def _sharing_a_key(
    wanted: Mapping[Key, list[Piece]], offered: Mapping[Key, list[Piece]]
) -> Iterator[tuple[Piece, Piece]]:
    for key, pieces in wanted.items():
        yield from product(pieces, offered.get(key, ()))


def _covered(pieces: Sequence[Piece]) -> set[int]:
    """The records that have all their pieces among these."""
    found: dict[tuple[int, int], set[int]] = defaultdict(set)
    for piece in pieces:
        found[piece.record, piece.of].add(piece.position)
    return {record for (record, of), positions in found.items() if len(positions) == of}
