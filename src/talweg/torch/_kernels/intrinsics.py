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

from talweg.torch._kernels import blas

_I16, _I32, _I64 = (ir.IntType(bits) for bits in (16, 32, 64))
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


@intrinsic
def _add_in_any_order(_: Any, a: Any, b: Any) -> Any:
    """Lets a sum be vectorised, while all other arithmetic keeps its order."""
    return a(a, a), lambda context, builder, _, args: builder.fadd(*args, flags=["reassoc"])


@intrinsic
def _call_sgemm(_: Any, function: Any, words: Any, a: Any, b: Any, c: Any) -> Any:
    """Of addresses: the function's, that of the `words` from `blas.arguments`, the matrices'."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        function, words, a, b, c = args
        at = [builder.add(words, _I64(8 * i)) for i in range(blas.ARGUMENTS)]
        order = blas.in_order(at, a, b, c)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(order))
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in order]
        builder.call(builder.inttoptr(function, kind.as_pointer()), pointers)

    return types.void(*[types.int64] * 5), emit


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
    """To the nearest, ties to even."""
    bits = builder.bitcast(x, _I32)
    half = builder.add(builder.and_(builder.lshr(bits, _I32(16)), _I32(1)), _I32(0x7FFF))
    rounded = builder.lshr(builder.add(bits, half), _I32(16))
    is_nan = builder.fcmp_unordered("uno", x, x)
    return builder.trunc(builder.select(is_nan, _I32(0x7FC0), rounded), _I16)


def _widen_float16(builder: Any, bits: Any) -> Any:
    return builder.fpext(builder.bitcast(bits, ir.HalfType()), ir.FloatType())


def _narrow_float16(builder: Any, x: Any) -> Any:
    return builder.bitcast(builder.fptrunc(x, ir.HalfType()), _I16)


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
    """A decayed moment is denormal for a long time, and costs an x86 up to 100 times as much."""
    mode = _control(builder, "llvm.x86.sse.stmxcsr", _I32(0))
    _set_mode(builder, builder.or_(mode, _I32(_FLUSH_TO_ZERO)))
    return mode


_NAMES = {
    "float32": types.float32,
    "float64": types.float64,
    "absolute": _function("llvm.fabs"),
    "sqrt": _function("llvm.sqrt"),
    "exp": _function("llvm.exp"),
    "log": _function("llvm.log"),
    "power": _function("llvm.pow", 2),
    "select": _select,
    "add_in_any_order": _add_in_any_order,
    "pointer_bool": _pointer(types.uint8, ir.IntType(8)),
    "pointer_int64": _pointer(types.int64, _I64),
    "pointer_float16": _pointer(types.uint16, _I16),
    "pointer_bfloat16": _pointer(types.uint16, _I16),
    "pointer_float32": _pointer(types.float32, ir.FloatType()),
    "pointer_float64": _pointer(types.float64, ir.DoubleType()),
    "widen_float16": _fixed(types.float32(types.uint16), _widen_float16),
    "widen_bfloat16": _fixed(types.float32(types.uint16), _widen_bfloat16),
    "narrow_float16": _fixed(types.uint16(types.float32), _narrow_float16),
    "narrow_bfloat16": _fixed(types.uint16(types.float32), _narrow_bfloat16),
    "claim": _fixed(
        types.int64(_BLOCK), lambda builder, x: builder.atomic_rmw("add", x, _I64(1), "monotonic")
    ),
    "after": _fixed(_BLOCK(_BLOCK), lambda builder, x: builder.gep(x, [_I64(1)])),
    "call_sgemm": _call_sgemm,
    "flush_denormals": _fixed(types.int32(), _flush_denormals),
    "restore": _fixed(types.int32(types.int32), _set_mode),
}
