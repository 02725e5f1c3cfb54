"""Spells the names of parameters without the habits of their frameworks.

"layers.0.q_proj.weight" and "params/layers_0/query/kernel" are both ("layers", "0", "query").
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

from talweg.engine.names import dotted

Key: TypeAlias = tuple[str, ...]
Spelling: TypeAlias = list[list[Key]]
"""For each parameter of a model, the key of each of its names."""

PROJECTIONS = ("query", "key", "value")
"""What torch's attention keeps in one matrix, in this order."""

_FUSED = {"in_proj_weight": (), "in_proj_bias": ("bias",)}
_UNFUSED = {f"{full[0]}_proj_weight": full for full in PROJECTIONS}  # with kdim= or vdim=
_WEIGHT = ("weight", "kernel", "w", "scale", "gamma", "embedding", "embeddings")
_BIAS = ("beta", "b")
_LAYERS = {"out_proj": "out", "o_proj": "out", "output_proj": "out", "attention_output": "out"}
_LAYERS |= {f"{x}_proj": full for full in PROJECTIONS for x in (full, full[0])}
_NUMBER = re.compile(r"_(\d+)(?=\.|$)")


def key_of(name: str) -> Key:
    """A layer's weight goes by the layer's path alone, as a bare parameter in its place would."""
    *path, last = _NUMBER.sub(r".\1", dotted(name).lower()).split(".")
    last = _UNFUSED.get(last, last)
    ending = () if last in _WEIGHT else ("bias",) if path and last in _BIAS else (last,)
    return (*(_LAYERS.get(part, part) for part in path), *ending)


def projections_of(key: Key) -> list[Key]:
    """The keys that the thirds of torch's fused projection would have by themselves, if any."""
    if not key or key[-1] not in _FUSED:
        return []
    return [(*key[:-1], projection, *_FUSED[key[-1]]) for projection in PROJECTIONS]


def model_names(model: Sequence[Sequence[str]]) -> set[str]:
    """Keras may begin every path with the name of the model, which this gives in each spelling."""
    roots = [{name.partition("/")[0] for name in names if name.count("/") > 1} for names in model]
    return set.intersection(*roots) if roots else set()


def spelling(model: Sequence[Sequence[str]], roots: Collection[str]) -> Spelling:
    """A model's keys, without Flax's "params" or any of these `roots`."""

    def key(name: str) -> Key:
        root, _, rest = dotted(name).partition(".")
        return key_of(rest if rest and root in ("params", *roots) else name)

    return [list(map(key, names)) for names in model]


def unwrapped(model: Spelling) -> Iterator[Spelling]:
    """A model's keys without more and more of what they all begin with."""
    while len(starts := {key[:1] for keys in model for key in keys}) == 1 and starts != {()}:
        yield (model := [[key[1:] for key in keys] for keys in model])
