"""Pairs the parameters of a snapshot with those of an optimiser, given the keys of both.

Mostly one parameter answers to one. But a stack of layers answers to all its unrolled layers, and
torch's fused attention projection to a query, a key and a value. So it is pieces that are paired.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations, product
from typing import NamedTuple, Self

from talweg.snapshot import habits
from talweg.snapshot.habits import Key, Spelling
from talweg.snapshot.records import Record

WHOLE, PROJECTIONS, LAYERS = "whole", "projections", "layers"
"""The ways to cut a parameter."""


class Piece(NamedTuple):
    """Number `position` of the `of` equal pieces that a record is cut into."""

    record: int
    cut: str = WHOLE
    position: int = 0
    of: int = 1

    def span(self, record: Record) -> range:
        """Its elements, in canonical order."""
        size = record.layout.size // self.of
        return range(self.position * size, (self.position + 1) * size)

    def dims(self, record: Record) -> tuple[int, int, int]:
        batch, outputs, inputs = record.dims
        if self.cut == LAYERS:
            return batch // self.of, outputs, inputs
        return batch, outputs // self.of, inputs


@dataclass
class Matches:
    """What has been paired so far.

    Attributes:
        sources: The snapshot's parameters.
        targets: The optimiser's parameters.
        pairs: The source's piece for each of the targets' pieces that has one.
        ambiguous: A clause for each name that could mean several others.
        shifted: The targets that are paired by Keras' numbering, though a source has their name.
    """

    sources: Sequence[Record]
    targets: Sequence[Record]
    pairs: dict[Piece, Piece] = field(default_factory=dict)
    ambiguous: set[str] = field(default_factory=set)
    shifted: Sequence[int] = ()

    def by_target(self) -> dict[int, list[tuple[Piece, Piece]]]:
        """The pairs of each target that has all its pieces, in their order."""
        whole, found = _covered(self.pairs), defaultdict(list)
        for target, source in sorted(self.pairs.items()):
            if target.record in whole:
                found[target.record].append((target, source))
        return dict(found)

    def used(self) -> set[int]:
        """The sources that are used in full."""
        return _covered([source for pairs in self.by_target().values() for _, source in pairs])

    def uses_all(self) -> bool:
        return len(self.used()) == len(self.sources)

    def is_complete(self) -> bool:
        return self.uses_all() and len(self.by_target()) == len(self.targets)

    def extended(self, theirs: Spelling, ours: Spelling, whole_only: bool = False) -> Self:
        """With what these keys pair of the rest: whole parameters first, and then pieces."""
        new = replace(self, pairs=dict(self.pairs), ambiguous=set())
        in_pieces = () if whole_only else permutations((WHOLE, PROJECTIONS, LAYERS), 2)
        for their_cut, our_cut in ((WHOLE, WHOLE), *in_pieces):
            source = _Side(self.sources, theirs, their_cut, set(new.pairs.values()))
            target = _Side(self.targets, ours, our_cut, set(new.pairs))
            if their_cut == LAYERS:
                wanted = target.free_pieces()
                new._pair(source.free_pieces(wanted), wanted)
            elif offered := source.free_pieces():
                new._pair(offered, target.free_pieces(offered))
        return new

    def note_ambiguous(self, sources: Collection[Piece], targets: Collection[Piece]) -> None:
        theirs = ", ".join(sorted({self.sources[x.record].name for x in sources}))
        ours = ", ".join(sorted({self.targets[x.record].name for x in targets}))
        self.ambiguous.add(f"the snapshot's {theirs} could be the optimiser's {ours}")

    def _pair(self, offered: Mapping[Key, list[Piece]], wanted: Mapping[Key, list[Piece]]) -> None:
        """Pair the pieces that answer to each other and to no other."""
        options: dict[Piece, set[Piece]] = defaultdict(set)
        claims: dict[Piece, set[Piece]] = defaultdict(set)
        for key, pieces in wanted.items():
            for target, source in product(pieces, offered.get(key, ())):
                options[target].add(source)
                claims[source].add(target)
        for target, choices in options.items():
            rivals = set().union(*(claims[source] for source in choices))
            if len(choices) == len(rivals) == 1:
                (self.pairs[target],) = choices
            else:
                self.note_ambiguous(choices, rivals)


class _Side(NamedTuple):
    """The parameters of the snapshot or of the optimiser, under one way to cut them."""

    records: Sequence[Record]
    spelling: Spelling
    cut: str
    taken: Collection[Piece]

    def free_pieces(self, others: Container[Key] = ()) -> dict[Key, list[Piece]]:
        """The pieces that are not yet paired, by key. A record is only ever cut in one way.

        `others` are the other side's keys, which show where a stack's layers have their numbers.
        """
        found: dict[Key, list[Piece]] = defaultdict(list)
        cut_otherwise = {piece.record for piece in self.taken if piece.cut != self.cut}
        for number, (record, keys) in enumerate(zip(self.records, self.spelling, strict=True)):
            if number in cut_otherwise:
                continue
            for parts in (x for key in keys for x in self._keys_of_pieces(record, key, others)):
                for position, part in enumerate(parts):
                    if (piece := Piece(number, self.cut, position, len(parts))) not in self.taken:
                        found[part].append(piece)
        return found

    def _keys_of_pieces(
        self, record: Record, key: Key, others: Container[Key]
    ) -> Iterator[list[Key]]:
        """A key for each piece, once for each way to read the record's key."""
        batch, outputs, _ = record.dims
        if self.cut == WHOLE:
            yield [key]
        elif self.cut == PROJECTIONS and batch == 1 and not outputs % 3:
            yield habits.projections_of(key)
        elif self.cut == LAYERS and "b" in record.layout.axes:
            for at in range(len(key) + 1):
                numbers = map(str, range(record.canonical_shape[0]))
                layers = [(*key[:at], number, *key[at:]) for number in numbers]
                if all(layer in others for layer in layers):
                    yield layers


def _covered(pieces: Collection[Piece]) -> set[int]:
    """The records that have all their pieces among these."""
    found: dict[tuple[int, int], set[int]] = defaultdict(set)
    for piece in pieces:
        found[piece.record, piece.of].add(piece.position)
    return {record for (record, of), positions in found.items() if len(positions) == of}
