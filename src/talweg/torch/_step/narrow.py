"""Narrow state in torch, whose strips follow the storage order of each rank's codes.

Codes mean nothing under other strides or another sharding, so there they are decoded first.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from talweg.engine import narrow
from talweg.engine.plan import Entry
from talweg.ops.strips import STRIP, scales_shape
from talweg.ops.torch import xp
from talweg.rules.base import State
from talweg.torch._distributed import shards
from talweg.torch._step import tensors

_PIECE_ON_CPU, _PIECE_ON_ACCELERATOR = 2**17, 2**23


def pieces(arrays: State, codes: Tensor) -> Iterator[tuple[int, State]]:
    """Cut the arrays into views in the storage order of `codes`, and yield each with its offset.

    The pieces are short where the strips allow it, so that eager operations need no large
    temporaries.
    """
    odd = (x.shape != codes.shape and not narrow.is_scales(key) for key, x in arrays.items())
    if any(x.is_sparse for x in arrays.values()) or any(odd):
        yield 0, arrays
        return
    order, size = tensors.storage_order(codes), codes.numel()
    arrays = {key: x if narrow.is_scales(key) else x.permute(order) for key, x in arrays.items()}
    strips = {key: STRIP if narrow.is_scales(key) else 1 for key in arrays}
    by_row = any(x.ndim > 1 for key, x in arrays.items() if narrow.is_scales(key))
    if size and (
        (by_row and codes.shape[-1] % STRIP) or not all(map(Tensor.is_contiguous, arrays.values()))
    ):
        yield 0, arrays
        return
    length = _PIECE_ON_CPU if codes.is_cpu else _PIECE_ON_ACCELERATOR
    for start in range(0, size, length):
        cuts = {key: slice(start // n, (start + length) // n) for key, n in strips.items()}
        yield start, {key: x.view(-1)[cuts[key]] for key, x in arrays.items()}


def decoded(entry: Entry, table: Mapping[str, Any], key: str, weight: Tensor | None = None) -> Any:
    """The values of one of a table's arrays, sharded as it is. Only a carry needs its `weight`."""
    codes, code = table[key], narrow.code_in(table, key, entry.parameter.dtype)
    if code is None:
        return codes
    values = torch.empty_like(codes, dtype=getattr(torch, entry.dtype))
    if codes.is_meta:
        return values
    arrays = {key: shards.local(codes, codes), "values": shards.local(values, values)}
    given = {name: table[name] for name in narrow.scales_of(key, table)} | {"param": weight}
    arrays |= {name: x.to(codes.device) for name, x in given.items() if x is not None}
    for _, piece in pieces(arrays, arrays[key]):
        piece["values"].copy_(code.read(xp, piece, key, entry.dtype))
    return values


def recode(entry: Entry, table: dict[str, Any], key: str, like: Tensor, param: Tensor) -> None:
    """Bring one of a table's arrays into the entry's code. It is to be laid out as `like`.

    Every rank must call this for a carry, since it may gather the parameter.
    """
    old, spec = table[key], entry.state[key]
    was = narrow.code_in(table, key, entry.parameter.dtype)
    if was == spec.code and _strips_fit(entry, table, key, like):
        return
    values = decoded(entry, table, key, _weight(param, old) if key == "carry" else None)
    new = torch.empty_like(like, dtype=getattr(torch, spec.dtype), device=param.device)
    arrays, scales = {key: shards.local(new, new)}, {}
    if scales_key := spec.code and spec.code.scales_key(key):
        shape = local_scales_shape(entry, arrays[key])
        scales[scales_key] = torch.zeros(shape, dtype=torch.float32, device=param.device)
    arrays |= scales | {"values": shards.local(values, new).to(param.device)}
    arrays |= {"param": _weight(param, new)} if key == "carry" else {}
    for _, piece in pieces(arrays, arrays[key]):
        values = {key: xp.astype(piece["values"], entry.dtype)}
        for name, x in narrow.encode(xp, entry.codes, piece, values).items():
            piece[name].copy_(x)
    for name in narrow.scales_of(key, table).keys() - scales.keys():
        del table[name]
    for name, x in ({key: new} | scales).items():
        table[name] = x


def local_scales_shape(entry: Entry, codes: Tensor) -> tuple[int, ...]:
    """The shape of the scales for this rank's part of an array of codes."""
    return scales_shape(codes.shape, by_row=entry.view is not None or entry.storage.by_row)


def _weight(param: Tensor, like: Tensor) -> Tensor:
    return shards.local(param, like).detach()


def _strips_fit(entry: Entry, table: Mapping[str, Any], key: str, like: Tensor) -> bool:
    scales_key = (code := entry.state[key].code) and code.scales_key(key)
    if not scales_key:
        return True
    old, wanted = shards.local(table[key], table[key]), shards.local(like, like)
    same_cut = table[scales_key].shape == local_scales_shape(entry, wanted)
    return same_cut and shards.are_alike(table[key], like) and tensors.same_order(old, wanted)
