"""Finds where in a snapshot each of an optimiser's parameters is.

Mostly one parameter answers to one. But a stack of layers answers to all its unrolled layers, and
torch's fused attention projection to a query, a key and a value. So it is pieces that are paired.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, product
from typing import NamedTuple, TypeAlias

from talweg._config import WrongType, suggest
from talweg.engine.names import dotted
from talweg.snapshot import habits
from talweg.snapshot.habits import Key, Spelling
from talweg.snapshot.records import Record

Names: TypeAlias = Mapping[str, str] | Callable[[str], str | None] | None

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
    ambiguous: list[str] = field(default_factory=list)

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

    `in_keras` says so of the snapshot and of the optimiser. Keras' layers are numbered anew as a
    last resort, and only if that matches them all.
    """
    renamed, own = _renamed(sources, names), [target.names for target in targets]
    of_keras = compress((sources, targets), in_keras)
    roots = {root for x in of_keras for root in habits.model_name([record.name for record in x])}
    best = exact = Matches()
    _pair(
        exact,
        _index(sources, _verbatim(renamed)),
        _index(targets, _verbatim(own)),
        sources,
        targets,
    )

    def is_complete(found: Matches) -> bool:
        return (len(found.used()), len(found.by_target())) == (len(sources), len(targets))

    for theirs, ours in habits.spellings(renamed, own, roots):
        if not is_complete(best):
            found = _match(Matches(dict(exact.pairs)), sources, targets, theirs, ours)
            best = max(best, found, key=_score)
    for theirs, ours in habits.spellings(renamed, own, roots) if any(in_keras) else ():
        if not is_complete(best):
            theirs, ours = habits.renumbered(theirs), habits.renumbered(ours)
            found = _match(Matches(), sources, targets, theirs, ours)
            best = found if is_complete(found) else best
    return best


def _verbatim(model: Sequence[Sequence[str]]) -> Spelling:
    return [[(name,) for name in names] for names in model]


def _score(found: Matches) -> int:
    return len(found.pairs) + len(found.ambiguous)


def _renamed(sources: Sequence[Record], names: Names) -> list[tuple[str, ...]]:
    """The snapshot's names after the user's changes."""
    if names is None:
        return [source.names for source in sources]
    if isinstance(names, Mapping):
        names = _by_table(names, [name for source in sources for name in source.names])
    elif not callable(names):
        raise WrongType(f"names must be a mapping or a function, got {names!r:.80}")
    renamed = [tuple(names(name) for name in source.names) for source in sources]
    for source, each in zip(sources, renamed, strict=True):
        if not all(isinstance(x, str | None) for x in each):
            raise WrongType(f"names must give a string or None, and gave {each} for {source.name}")
    return [
        tuple(old if new is None else new for old, new in zip(source.names, each, strict=True))
        for source, each in zip(sources, renamed, strict=True)
    ]


def _by_table(table: Mapping[str, str], known: Sequence[str]) -> Callable[[str], str | None]:
    """A key is a parameter's name, or the path of a module that holds some. The longest wins."""

    def leads_to(key: str, name: str) -> bool:
        return f"{dotted(name)}.".startswith(f"{dotted(key)}.")

    for key, new in table.items():
        if not isinstance(key, str) or not isinstance(new, str):
            raise WrongType(f"names must map strings to strings, got {key!r}: {new!r}")
        if key not in known and not any(leads_to(key, name) for name in known):
            raise ValueError(
                "names maps the snapshot's names to the optimiser's, and the snapshot has no "
                f"{key!r}; {suggest(key, known[:50])}"
            )

    def rename(name: str) -> str | None:
        key = (
            name
            if name in table
            else max((x for x in table if leads_to(x, name)), key=len, default=None)
        )
        return None if key is None else (table[key] + name[len(key) :]).lstrip("./")

    return rename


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
        if (
            clause := f"the snapshot's {theirs} could be the optimiser's {ours}"
        ) not in found.ambiguous:
            found.ambiguous.append(clause)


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
