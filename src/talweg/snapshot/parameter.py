"""Whether one parameter can go on from its pieces of a snapshot, and the arrays that it gets."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from talweg.engine.state import AVERAGE, OWN_ARRAYS
from talweg.ops import work_dtype
from talweg.snapshot import axes, contents, statistics, variants
from talweg.snapshot.contents import Snapshot
from talweg.snapshot.pieces import PROJECTIONS, Piece
from talweg.snapshot.records import Record
from talweg.snapshot.refusals import is_unnamed
from talweg.snapshot.statistics import FACTORS, Source
from talweg.snapshot.variants import CORRECTED_MAXIMUM, family

_CALLED = {"mask": "pruning mask", AVERAGE: "average"}
_FUSED = (
    "the query, key and value are one matrix in torch, unless its recipe gives in_proj_weight "
    "the override split=3"
)


class ParameterImport:
    """The import of one parameter, the `target`, from pairs of its own and the snapshot's pieces.

    Attributes:
        wrong_shape: Why the snapshot's parameter is not this one, if it is not.
        misfit: Why the target's rule cannot go on from the snapshot's slots, if it cannot.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        framework: str,
        target: Record,
        pairs: Sequence[tuple[Piece, Piece]],
    ) -> None:
        self._snapshot, self._read = snapshot, functools.partial(contents.read, snapshot)
        self._records = [snapshot._contents.records[theirs.record] for _, theirs in pairs]
        same_framework = framework == snapshot._contents.framework
        self._target = target = axes.aligned(target, self._records[0], same_framework)
        rows = list(zip(self._records, pairs, strict=True))
        self._sources = [Source(x, theirs.span(x), ours.span(target)) for x, (ours, theirs) in rows]
        shapes = (_wrong_shape(x, theirs, target, ours) for x, (ours, theirs) in rows)
        self._is_fused = any(piece.cut == PROJECTIONS for piece in pairs[0])
        self.wrong_shape = next(filter(None, shapes), None)
        self.misfit = self.wrong_shape or next(self._misfits(), None)

    @property
    def count(self) -> int:
        return 0 if self.misfit else self._records[0].count

    @property
    def keys(self) -> list[str]:
        """Those of the target's arrays that come from the snapshot."""
        if self.wrong_shape:
            return []
        own = [key for key in OWN_ARRAYS if key in self._target.keys and self._has(key)]
        slots = [key for key in self._target.keys if key not in OWN_ARRAYS]
        return own if self.misfit else slots + own

    @property
    def rates(self) -> tuple[float | None, float | None]:
        """The rate of the next step, in the snapshot and here."""
        return self._records[0].rate, self._target.rate

    def losses(self) -> Iterator[str]:
        """What a strict import refuses. Each sentence has a place for the parameter's name."""
        if self.wrong_shape:
            return
        for key, called in _CALLED.items():
            if self._is_left_out(key):
                yield f"the {called} of {{}} is left out"
            elif self._starts_anew(key) and not self._records[0].is_native:
                yield f"the {called} of {{}} starts anew"

    def remarks(self) -> Iterator[str]:
        """What the user should know. Each sentence has a place for the parameter's name."""
        first, target = self._records[0], self._target
        if self.wrong_shape:
            return
        if is_unnamed(first.name) and is_unnamed(target.name):
            yield "{} are matched by their order alone; pass the model, to match them by name"
        if axes.is_turned_on_a_guess(target, first):
            yield "the state of {} is transposed on a guess; layouts= says what its axes mean"
        if self._is_left_out("carry"):
            yield "the Kahan carry of {} is left out"
        if self._starts_anew(AVERAGE) and first.is_native:
            yield "the average of {} starts now"
        if self.misfit:
            # Until its first update, a parameter is its own average.
            if AVERAGE in self.keys and first.count:
                yield "the average of {} starts anew with its rule"
            return
        if statistics.factored_sizes(first) != statistics.factored_sizes(target):
            yield "the second moment of {} is factored along other axes here"
        if self._is_fused and statistics.has_canonical_view(target) and not self._blocks:
            yield f"the steps of {{}} will differ, since {_FUSED}"
        if variants.is_in_doubt(first, target, self._snapshot._contents.recipe is not None):
            yield (
                "the slots of {} depend on rate_in_momentum or max_of, which a JAX state does not "
                "show; pass recipe= to JAX's export_state and import_state"
            )

    def _is_left_out(self, key: str) -> bool:
        return key not in self.keys and any(key in record.by_weight for record in self._records)

    def _starts_anew(self, key: str) -> bool:
        return key not in self.keys and key in self._target.keys

    def array(self, key: str) -> np.ndarray:
        """One of the `keys`, in the target's own axes, and in C order."""
        x = self._array(key)
        return np.asarray(
            x, work_dtype(self._target.dtype) if x.dtype.kind == "f" else None, order="C"
        )

    def _array(self, key: str) -> np.ndarray:
        target = self._target
        if key in target.by_weight:
            return self._by_weight(key)
        if statistics.are_alike(self._sources, target):
            return self._read(self._records[0], key)
        if statistics.is_factored(target):
            return statistics.factor(target, key, self._by_weight("v"))
        slot = target.slot_of(key)
        stacks = {target.key_of(slot, i): blocks for i, blocks in enumerate(self._blocks or ())}
        return statistics.gather(stacks[key], slot, self._read)

    def _by_weight(self, key: str) -> np.ndarray:
        parts = [self._part(key, record, span) for record, span, _ in self._sources]
        return self._target.from_canonical(np.concatenate(parts) if parts[1:] else parts[0])

    def _part(self, key: str, record: Record, span: range) -> np.ndarray:
        if key not in record.by_weight:
            return statistics.second_moment(record, self._read)[span.start : span.stop]
        x = contents.read_span(self._snapshot, record, key, span)
        if key == "m" and (factor := variants.momentum_factor(record, self._target)) != 1:
            x *= factor
        return x

    def _has(self, key: str) -> bool:
        """A carry is what one type of weight has lost, so it means nothing beside another."""
        is_meant = key != "carry" or all(x.dtype == self._target.dtype for x in self._records)
        return is_meant and all(key in record.by_weight for record in self._records)

    @functools.cached_property
    def _blocks(self) -> list[list[statistics.Block]] | None:
        return statistics.find_blocks(self._sources, self._target)

    def _misfits(self) -> Iterator[str]:
        target, first = self._target, self._records[0]
        for record in self._records:
            if "" not in (record.rule, target.rule) and family(record.rule) != family(target.rule):
                yield f"its rule was {record.rule} and is now {target.rule}"
            if (theirs := _slots(record)) != (ours := _slots(target)):
                yield f"it had the slots {sorted(theirs)}, and now has {sorted(ours)}"
            if record.count != first.count:
                yield f"the counts of {first.name} and {record.name} differ"
            if variants.of_both(record, target).count(CORRECTED_MAXIMUM) == 1:
                yield f"only one of the two has {CORRECTED_MAXIMUM}, which is optax's AMSGrad"
            if "m" in ours and variants.momentum_factor(record, self._target) is None:
                yield "only one of the two has rate_in_momentum, and the rate is 0 or unknown"
        if not (
            not target.statistics
            or statistics.are_alike(self._sources, target)
            or statistics.is_factored(target)
            or self._blocks
        ):
            cause = _FUSED if self._is_fused else "block_size, split and layouts decide those"
            yield (
                f"its statistics are for the blocks {_stacks(first)}, and it now has "
                f"{_stacks(target)}; {cause}"
            )


def _slots(record: Record) -> set[str]:
    return record.slots - {*FACTORS} | {"v"} if statistics.is_factored(record) else record.slots


def _stacks(record: Record) -> str:
    shapes = record.view.stacks if record.view else [record.layout.shape]
    return " and ".join("×".join(map(str, shape)) for shape in shapes)


def _wrong_shape(source: Record, theirs: Piece, target: Record, ours: Piece) -> str | None:
    """Attention's heads may have an axis in only one of them, so the outputs and inputs count."""
    a, b = theirs.dims(source), ours.dims(target)
    are_lines = math.prod(a) == max(a) == max(b) == math.prod(b)  # a row may answer to a column
    windows = {source.window, target.window} - {()}
    if (a == b or are_lines) and len(windows) < 2:
        return None
    return (
        f"it has shape {target.layout.shape} with the axes {target.layout.axes!r}, and the "
        f"snapshot's {source.name} {source.layout.shape} with {source.layout.axes!r}; "
        "layouts= corrects the axes"
    )
