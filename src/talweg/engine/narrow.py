"""Narrow state: how values are kept in 8 or 16 bits between steps.

A step decodes them, works in float32, and encodes what has changed. The 8-bit codes follow
FlashOptim (arXiv 2602.23349), but keep their scales in float32.

A slow average changes by less than one code in a step, so rounding to the nearest would freeze it.
Noise between −½ and ½ of a code is added first, which makes the rounding right on average.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from talweg.ops import Array, Ops, host, strips, work_dtype
from talweg.rules.base import State

# A scale stays between these, so that its square and its inverse are finite.
_TINY, _HUGE = 1e-35, 1e37


class Code:
    """One way to keep an array's values. The codes have the array's shape and this `dtype`."""

    dtype: ClassVar[str]

    def scales_key(self, key: str) -> str | None:
        """Where the scales of the codes at `key` are kept, if they have any."""
        return None

    def read(self, xp: Ops, arrays: State, key: str, work: str) -> Array:
        """The values that `arrays` has at `key`, in the type `work`."""
        return xp.astype(arrays[key], work)

    def write(self, xp: Ops, arrays: State, key: str, x: Array, noise: Array) -> State:
        """Encode `x`, and return its codes and any scales by their keys.

        The codes are still in the type of `x`. `arrays` has the arrays that they will replace.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class BFloat16(Code):
    """The top half of a float32."""

    dtype: ClassVar = "bfloat16"

    def write(self, xp: Ops, arrays: State, key: str, x: Array, noise: Array) -> State:
        return {key: xp.round_to_bfloat16(x, noise)}


@dataclass(frozen=True)
class Remainder(Code):
    """A Kahan carry, in 240ths of the distance from its weight to the next value of `weight_dtype`.

    It reads the weight as "param": before the step to decode, and after it to encode. A carry is
    half of that distance at most. The spare codes let it grow past a tie that rounds back.
    """

    weight_dtype: str

    dtype: ClassVar = "int8"

    def read(self, xp: Ops, arrays: State, key: str, work: str) -> Array:
        return xp.astype(arrays[key], work) * self._unit(xp, xp.astype(arrays["param"], work))

    def write(self, xp: Ops, arrays: State, key: str, x: Array, noise: Array) -> State:
        unit = self._unit(xp, xp.astype(arrays["param"], xp.dtype(x)))
        return {key: xp.round_between(x / unit + noise, -127, 127)}

    def _unit(self, xp: Ops, weight: Array) -> Array:
        digits, least = {"bfloat16": (7, 2.0**-100), "float16": (10, 2.0**-14)}[self.weight_dtype]
        return xp.power_of_two(weight, least) * (2.0**-digits / 240)


class _Scaled(Code):
    """An 8-bit code in which each strip of 128 values shares a scale s.

    A strip's largest value is kept exactly, and so takes no noise. Encoding decoded values
    therefore gives the same codes and scales again.
    """

    kind: ClassVar[str]

    def scales_key(self, key: str) -> str:
        return f"{key}_{self.kind}_scales"

    def read(self, xp: Ops, arrays: State, key: str, work: str) -> Array:
        codes, scales = (xp.astype(arrays[k], work) for k in (key, self.scales_key(key)))
        return self._decode(xp, codes, xp.over_strips(scales, codes))

    def write(self, xp: Ops, arrays: State, key: str, x: Array, noise: Array) -> State:
        old, magnitude = arrays[self.scales_key(key)], abs(x)
        largest = xp.minimum(xp.strip_max(magnitude, old), _HUGE)
        noise = xp.where(magnitude < xp.over_strips(largest, x), noise, 0.0)
        codes, scales = self._encode(xp, x, largest, noise)
        return {key: codes, self.scales_key(key): scales}

    def _decode(self, xp: Ops, q: Array, s: Array) -> Array:
        raise NotImplementedError

    def _encode(self, xp: Ops, x: Array, largest: Array, noise: Array) -> tuple[Array, Array]:
        raise NotImplementedError


@dataclass(frozen=True)
class Signed(_Scaled):
    """The code for momenta: s = max|x|;   q = 254·x/(s + |x|), which is finest near zero."""

    dtype: ClassVar = "int8"
    kind: ClassVar = "signed"

    def _decode(self, xp: Ops, q: Array, s: Array) -> Array:
        return s * (q / (254 - abs(q)))

    def _encode(self, xp: Ops, x: Array, largest: Array, noise: Array) -> tuple[Array, Array]:
        s = xp.over_strips(xp.maximum(largest, _TINY), x)
        return xp.round_between(254 * (x / (s + abs(x))) + noise, -127, 127), largest


@dataclass(frozen=True)
class NonNegative(_Scaled):
    """The code for sums of squares: s = max √x;   q = 255·√x/s, and at least 1.

    A rule divides by such a slot. If a small value beside a much larger one were rounded to code 0,
    its weight would take a huge step.
    """

    dtype: ClassVar = "uint8"
    kind: ClassVar = "nonnegative"

    def _decode(self, xp: Ops, q: Array, s: Array) -> Array:
        root = s * (q * (1 / 255))
        return root * root

    def _encode(self, xp: Ops, x: Array, largest: Array, noise: Array) -> tuple[Array, Array]:
        s = xp.sqrt(largest)
        q = xp.sqrt(x) * xp.over_strips(255 / xp.maximum(s, _TINY), x)
        return xp.round_between(q + noise, 1, 255), s


@dataclass(frozen=True)
class Undeclared(_Scaled):
    """The code for a slot that does not say its kind: s = max|x|;   q = ±127·√(|x|/s).

    In a strip without negative values no positive one falls to code 0, so a rule may divide by it.
    """

    dtype: ClassVar = "int8"
    kind: ClassVar = "undeclared"

    def _decode(self, xp: Ops, q: Array, s: Array) -> Array:
        root = q * (1 / 127)
        return s * (root * abs(root))

    def _encode(self, xp: Ops, x: Array, largest: Array, noise: Array) -> tuple[Array, Array]:
        q = xp.sqrt(abs(x)) * xp.over_strips(127 / xp.maximum(xp.sqrt(largest), _TINY), x)
        q = xp.round_between(q + noise, 0, 127)
        has_negatives = xp.over_strips(xp.strip_max(-x, largest), x) > 0
        return xp.sign(x) * xp.where(has_negatives, q, xp.maximum(q, 1.0)), largest


SCALED = {code.kind: code for code in (Signed(), NonNegative(), Undeclared())}

Codes: TypeAlias = Mapping[str, Code]
"""The code of each narrow array, by its key."""


def decode(xp: Ops, codes: Codes, arrays: State, work: str) -> State:
    """The arrays with values in place of their codes, and without the scales."""
    plain = {key: x for key, x in arrays.items() if not is_scales(key)} if codes else arrays
    return plain | {key: codes[key].read(xp, arrays, key, work) for key in codes if key in arrays}


def encode(xp: Ops, codes: Codes, arrays: State, new: State, seed: Array = None) -> State:
    """Encode the `new` values that have a code. The caller converts them to their stored types.

    `arrays` has the arrays that they will replace. Without a `seed` there is no noise, so each
    value is rounded to the nearest code.
    """
    encoded = dict(new)
    for key in (key for key in new if key in codes):
        noise = 0.0 if seed is None else xp.noise(seed, new[key])
        encoded |= codes[key].write(xp, arrays, key, new[key], noise)
    return encoded


def seeds(counts: Array, places: Array) -> Array:
    """The seeds of the rounding noise, from the parameters' counts and their places in the plan.

    Only their low 32 bits are used.
    """
    return counts * strips.BY_COUNT + places * strips.BY_PARAMETER


def recode(arrays: State, like: Mapping[str, Any], weight: Array) -> State:
    """One parameter's NumPy arrays, in the codes of `like`, which has arrays or their specs.

    Only a carry that changes its code needs the `weight`.
    """
    weight_dtype = dtype_of(weight)
    recoded: State = {}
    for key in (key for key in arrays if not is_scales(key)):
        was, now = (code_in(table, key, weight_dtype) for table in (arrays, like))
        scales = scales_of(key, like)
        if was == now and all(arrays[name].shape == like[name].shape for name in scales):
            recoded |= {name: arrays[name] for name in (key, *scales)}
            continue
        work = work_dtype(dtype_of(arrays[key]), dtype_of(like[key]))
        x = (was or Code()).read(host, arrays | {"param": weight}, key, work)
        new = now.write(host, {**like, "param": weight}, key, x, 0.0) if now else {key: x}
        recoded |= {name: host.astype(x, dtype_of(like[name])) for name, x in new.items()}
    return recoded


def code_in(arrays: Mapping[str, Any], key: str, weight_dtype: str) -> Code | None:
    """The code that one of these arrays is in, or None if it is wide or has lost its scales."""
    if not has_8_bits(arrays[key]):
        return BFloat16() if dtype_of(arrays[key]) == "bfloat16" else None
    if key == "carry":
        return Remainder(weight_dtype)
    return next(iter(scales_of(key, arrays).values()), None)


def has_8_bits(x: Any) -> bool:
    return dtype_of(x) in ("int8", "uint8")


def dtype_of(x: Any) -> str:
    """The name of the type of any framework's array, or of an `ArraySpec`."""
    dtype = getattr(x, "dtype", "")
    return str(getattr(dtype, "name", dtype)).removeprefix("torch.")


def is_scales(key: object) -> bool:
    return isinstance(key, str) and key.endswith(tuple(x.scales_key("") for x in SCALED.values()))


def scales_of(key: str, arrays: Mapping[str, object]) -> dict[str, Code]:
    """The keys of the scales that `arrays` has for the codes at `key`, each with its code."""
    return {
        code.scales_key(key): code for code in SCALED.values() if code.scales_key(key) in arrays
    }
