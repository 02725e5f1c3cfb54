"""The few machine operations that a CPU kernel needs and Numba's Python cannot express.

Importing this module imports Numba, which a process does only if a kernel is not in the cache.
"""

import platform
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from talweg.ops.strips import BY_INDEX, STRIP
from talweg.torch._kernels import blas

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_BLOCK = types.CPointer(types.int64)
_FLUSH_TO_ZERO = 0x8040  # x86's control register: read and write denormals as zero
_X86 = platform.machine().lower() in ("x86_64", "amd64")


def compile_kernel(source: str) -> Any:
    """The C function, `void kernel(int64_t *block)`, that the source defines."""
    names = dict(_NAMES)
    exec(source, names)
    return numba.cfunc(types.void(_BLOCK), error_model="numpy", _nrt=False)(names["kernel"])


def _fixed(signature: Any, emit: Callable[..., Any]) -> Any:
    """An intrinsic of one signature, from a function of an IR builder and the arguments."""
    typed = signature, lambda context, builder, _, args: emit(builder, *args)
    typers = [lambda _: typed, lambda _, a: typed, lambda _, a, b: typed]
    return intrinsic(typers[len(signature.args)])


def _pointer(element: Any, spelled: ir.Type) -> Any:
    def emit(builder: Any, address: Any, offset: Any) -> Any:
        return builder.gep(builder.inttoptr(address, spelled.as_pointer()), [offset])

    return _fixed(types.CPointer(element)(types.int64, types.int64), emit)


@intrinsic
def _select(_: Any, condition: Any, a: Any, b: Any) -> Any:
    return a(types.boolean, a, a), lambda context, builder, _, args: builder.select(*args)


def _bound(symbol: str) -> Any:
    """x if it compares so with the bound, else the bound: one instruction, and NaN is lost."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(symbol, *args), *args)

    return intrinsic(lambda _, x, bound: (x(x, x), emit))


@intrinsic
def _add_in_any_order(_: Any, a: Any, b: Any) -> Any:
    """Lets a sum be vectorised, while all other arithmetic keeps its order."""
    return a(a, a), lambda context, builder, _, args: builder.fadd(*args, flags=["reassoc"])


@intrinsic
def _call_sgemm(_: Any, function: Any, words: Any, a: Any, b: Any, c: Any) -> Any:
    """Call sgemm, given its address, that of the `blas.arguments`, and those of A, B and C."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        function, words, a, b, c = args
        at = [builder.add(words, _I64(8 * i)) for i in range(blas.ARGUMENTS)]
        order = blas.in_order(at, a, b, c)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(order))
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in order]
        builder.call(builder.inttoptr(function, kind.as_pointer()), pointers)

    return types.void(*[types.int64] * 5), emit


@intrinsic
def _prefetch(_: Any, pointer: Any, index: Any) -> Any:
    """Ask the processor to fetch an element, which may lie past the end of its array."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        place = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [place.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch")
        builder.call(function, [place, _I32(0), _I32(3), _I32(1)])  # to read, to keep, of data

    return types.void(pointer, types.int64), emit


def _function(name: str, arity: int = 1) -> Any:
    """One of LLVM's own functions of floats, which it can vectorise."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind = ir.FunctionType(args[0].type, [args[0].type] * arity)
        return builder.call(builder.module.declare_intrinsic(name, [args[0].type], kind), args)

    typers = [lambda _, a: (a(a), emit), lambda _, a, b: (a(a, a), emit)]
    return intrinsic(typers[arity - 1])


def _widen_bfloat16(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.shl(builder.zext(bits, _I32), _I32(16)), ir.FloatType())


def _narrow_bfloat16(builder: Any, x: Any) -> Any:
    """Round a float32 to the bits of the nearest bfloat16, with ties to even."""
    bits = builder.bitcast(x, _I32)
    half = builder.add(builder.and_(builder.lshr(bits, _I32(16)), _I32(1)), _I32(0x7FFF))
    rounded = builder.lshr(builder.add(bits, half), _I32(16))
    is_nan = builder.fcmp_unordered("uno", x, x)
    return builder.trunc(builder.select(is_nan, _I32(0x7FC0), rounded), _I16)


def _widen_float16(builder: Any, bits: Any) -> Any:
    return builder.fpext(builder.bitcast(bits, ir.HalfType()), ir.FloatType())


def _narrow_float16(builder: Any, x: Any) -> Any:
    return builder.bitcast(builder.fptrunc(x, ir.HalfType()), _I16)


def _narrow_to_byte(builder: Any, x: Any) -> Any:
    """Convert a float to a byte. It must be a whole number that fits, with or without a sign."""
    return builder.trunc(builder.fptosi(x, _I32), _I8)


def _cut_to_bfloat16(builder: Any, x: Any, added: Any) -> Any:
    bits = builder.add(builder.bitcast(x, _I32), builder.fptosi(added, _I32))
    return builder.bitcast(builder.and_(bits, _I32(-65536)), ir.FloatType())


def _top_half(builder: Any, x: Any) -> Any:
    return builder.trunc(builder.lshr(builder.bitcast(x, _I32), _I32(16)), _I16)


def _exponent_alone(builder: Any, x: Any) -> Any:
    bits = builder.and_(builder.bitcast(x, _I32), _I32(0x7F800000))
    return builder.bitcast(bits, ir.FloatType())


def _larger_bits(builder: Any, largest: Any, x: Any) -> Any:
    """The larger of `largest` and the bits of `x`, a maximum that LLVM is free to vectorise.

    Positive floats have the same order as their bits.
    """
    bits = builder.bitcast(x, _I32)
    return builder.select(builder.icmp_signed(">", bits, largest), bits, largest)


def _noise(builder: Any, first: Any, index: Any) -> Any:
    """`Ops.noise`, given the bits for index 0."""
    step = builder.mul(builder.trunc(index, _I32), _I32(BY_INDEX))
    bits = builder.add(builder.trunc(first, _I32), step)
    return builder.fmul(builder.sitofp(bits, ir.FloatType()), ir.FloatType()(2.0**-32))


def _strip_of(element: Any, spelled: ir.Type) -> Any:
    """Room on the stack for the values of one strip."""
    room = lambda builder: cgutils.alloca_once(builder, spelled, STRIP)  # noqa: E731
    return _fixed(types.CPointer(element)(), room)


def _control(builder: Any, name: str, value: Any) -> Any:
    cell = cgutils.alloca_once_value(builder, value)
    if _X86:
        place = builder.bitcast(cell, cgutils.voidptr_t)  # older LLVMs mind a pointer's type
        kind = ir.FunctionType(ir.VoidType(), [place.type])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [place])
    return builder.load(cell)


def _set_mode(builder: Any, mode: Any) -> Any:
    return _control(builder, "llvm.x86.sse.ldmxcsr", mode)


def _flush_denormals(builder: Any) -> Any:
    """Have the processor treat denormals as zero, and return its earlier mode.

    A decayed moment is denormal for a long time, and costs an x86 up to 100 times as much.
    """
    mode = _control(builder, "llvm.x86.sse.stmxcsr", _I32(0))
    _set_mode(builder, builder.or_(mode, _I32(_FLUSH_TO_ZERO)))
    return mode


_NAMES = {
    "int32": types.int32,
    "int64": types.int64,
    "float32": types.float32,
    "float64": types.float64,
    "absolute": _function("llvm.fabs"),
    "sqrt": _function("llvm.sqrt"),
    "exp": _function("llvm.exp"),
    "log": _function("llvm.log"),
    "power": _function("llvm.pow", 2),
    "nearest": _function("llvm.rint"),
    "at_least": _bound(">"),
    "at_most": _bound("<"),
    "select": _select,
    "add_in_any_order": _add_in_any_order,
    "pointer_bool": _pointer(types.uint8, _I8),
    "pointer_int8": _pointer(types.int8, _I8),
    "pointer_uint8": _pointer(types.uint8, _I8),
    "pointer_int64": _pointer(types.int64, _I64),
    "pointer_float16": _pointer(types.uint16, _I16),
    "pointer_bfloat16": _pointer(types.uint16, _I16),
    "pointer_float32": _pointer(types.float32, ir.FloatType()),
    "pointer_float64": _pointer(types.float64, ir.DoubleType()),
    "widen_float16": _fixed(types.float32(types.uint16), _widen_float16),
    "widen_bfloat16": _fixed(types.float32(types.uint16), _widen_bfloat16),
    "narrow_float16": _fixed(types.uint16(types.float32), _narrow_float16),
    "narrow_bfloat16": _fixed(types.uint16(types.float32), _narrow_bfloat16),
    "narrow_int8": _fixed(types.int8(types.float32), _narrow_to_byte),
    "narrow_uint8": _fixed(types.uint8(types.float32), _narrow_to_byte),
    "cut_to_bfloat16": _fixed(types.float32(types.float32, types.float32), _cut_to_bfloat16),
    "top_half": _fixed(types.uint16(types.float32), _top_half),
    "exponent_alone": _fixed(types.float32(types.float32), _exponent_alone),
    "larger_bits": _fixed(types.int32(types.int32, types.float32), _larger_bits),
    "from_bits": _fixed(types.float32(types.int32), lambda b, x: b.bitcast(x, ir.FloatType())),
    "noise": _fixed(types.float32(types.int64, types.int64), _noise),
    "strip_of_float32": _strip_of(types.float32, ir.FloatType()),
    "strip_of_float64": _strip_of(types.float64, ir.DoubleType()),
    "claim": _fixed(
        types.int64(_BLOCK), lambda builder, x: builder.atomic_rmw("add", x, _I64(1), "monotonic")
    ),
    "after": _fixed(_BLOCK(_BLOCK), lambda builder, x: builder.gep(x, [_I64(1)])),
    "prefetch": _prefetch,
    "call_sgemm": _call_sgemm,
    "flush_denormals": _fixed(types.int32(), _flush_denormals),
    "restore": _fixed(types.int32(types.int32), _set_mode),
}
