"""A second device for torch, with real values and a GPU's strictness, on a machine without one.

Its tensors are on the "meta" device, and each storage has a shadow on the CPU with its values.
So every branch of a step can be taken, while an operation that mixes devices is refused.
"""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

DEVICE = torch.device("meta")

aten = torch.ops.aten
_COPIES = (aten.copy_, aten._to_copy)
_SOLVERS = ("linalg_eigh", "linalg_svd", "linalg_qr")
# On CUDA, element-wise operations take a CPU tensor of shape () for a number, except for these.
_TAKE_NO_CPU_SCALAR = (aten.clamp, aten.clamp_min, aten.clamp_max, aten.addcmul, aten.addcdiv)


class Accelerator(TorchDispatchMode):
    """Counts in `reads` how often the host has waited for a value. It can pass for Apple's MPS."""

    def __init__(self, mps):
        super().__init__()
        self.mps, self.reads = mps, 0
        self._shadows, self._owners = {}, {}

    def shadow(self, x):
        storage = x.untyped_storage()
        if storage._cdata not in self._shadows:
            self._pair(storage, torch.UntypedStorage(storage.nbytes()))
        return _view(self._shadows[storage._cdata], x)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        reads_device = any(x.is_meta for x in tensors)
        target = kwargs.get("device") or (DEVICE if reads_device else torch.device("cpu"))
        target = args[0].device if function.overloadpacket is aten.copy_ else target
        if not reads_device and target != DEVICE:
            return function(*args, **kwargs)
        self._check(function, tensors)
        shadows = {id(x): self.shadow(x) if x.is_meta else x for x in tensors}
        args, kwargs = tree_map_only(torch.Tensor, lambda x: shadows[id(x)], (args, kwargs))
        result = function(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
        makes_shape = function.overloadpacket in (aten.nonzero, aten.masked_select)
        leaves = target != DEVICE and function.overloadpacket in _COPIES
        self.reads += leaves or makes_shape or isinstance(result, int | float)
        self.reads += any(solver in function.name() for solver in _SOLVERS[:2])
        given = {id(shadows[id(x)]): x for x in tensors}

        def back(x):
            if not isinstance(x, torch.Tensor) or target != DEVICE:
                return x
            assert not self.mps or x.dtype != torch.float64, f"{function}: MPS has no float64"
            return given[id(x)] if id(x) in given else self._on_device(x)

        return tree_map(back, result)

    def _check(self, function, tensors):
        if self.mps and any(solver in function.name() for solver in _SOLVERS):
            raise NotImplementedError(f"{function} is not implemented for MPS")
        if function.overloadpacket in _COPIES:
            return
        pointwise = torch.Tag.pointwise in function.tags
        takes_scalars = pointwise and function.overloadpacket not in _TAKE_NO_CPU_SCALAR
        for position, x in enumerate(tensors):
            written = position == 0 and function._schema.is_mutable
            if not x.is_meta and (x.ndim or written or not takes_scalars):
                raise RuntimeError(f"{function}: expected all tensors to be on the same device")

    def _on_device(self, x):
        storage = x.untyped_storage()
        if storage._cdata not in self._owners:
            self._pair(torch.UntypedStorage(storage.nbytes(), device=DEVICE), storage)
        return _view(self._owners[storage._cdata], x)

    def _pair(self, owner, shadow):
        self._shadows[owner._cdata], self._owners[shadow._cdata] = shadow, owner


class _Methods(TorchFunctionMode):
    """What a tensor answers without going through the dispatcher."""

    def __init__(self, accelerator):
        super().__init__()
        self.accelerator = accelerator

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
            if function == torch.Tensor.is_mps.__get__:
                return self.accelerator.mps
            if function == torch.Tensor.is_meta.__get__:
                return False
            if function is torch.Tensor.data_ptr:
                with torch.utils._python_dispatch._disable_current_modes():
                    return self.accelerator.shadow(args[0]).data_ptr()
            if function is torch.Tensor.tolist:
                return args[0].cpu().tolist()
        return function(*args, **kwargs or {})


def _view(storage, like):
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


@contextlib.contextmanager
def accelerator(mps=False):
    with Accelerator(mps) as mode, _Methods(mode):
        yield mode
