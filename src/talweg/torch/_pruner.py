"""Pruning for people who keep their own optimiser, and the export of pruned weights."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from talweg._config import WrongType, convert
from talweg.engine.parameters import Hints
from talweg.engine.report import sparsity_stats
from talweg.engine.routing import select_pruned
from talweg.engine.state import FORMAT_VERSION
from talweg.engine.validation import check_version
from talweg.ops import host
from talweg.ops.torch import xp
from talweg.pruning import Prune, masks
from talweg.torch import _modes
from talweg.torch._distributed import shards
from talweg.torch._optimizer import Optimizer
from talweg.torch._parameters import survey

_Pruned = dict[str, tuple[Tensor, Tensor]]
"""Weights and their masks, by name."""


class Pruner:
    """Prunes a model with the timing and the masks of `Recipe(prune=...)`.

    Args:
        model: A model, or its named parameters. Of a sharded model, each rank holds whole masks
            and gathers the weights to choose them.
        optimizer: The pruner steps after each of its steps, except one that a `GradScaler` skips,
            and leaves frozen weights dense. Without one, call `step` after each update.
        layouts, roles: As for `Optimizer`.
    """

    def __init__(
        self,
        model: nn.Module | Iterable[Any],
        prune: Prune,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        layouts: Mapping[str, str] | None = None,
        roles: Mapping[str, str] | None = None,
    ) -> None:
        self.prune: Prune = convert(prune, Prune, "Pruner: prune")
        weights, parameters = survey(model, Hints.of(layouts, roles))
        rows = zip(weights, parameters, select_pruned(self.prune, parameters), strict=True)
        chosen = [(x, p) for x, p, pruned in rows if pruned and (x.requires_grad or not optimizer)]
        if not chosen:
            raise ValueError("Pruner: there is no trainable weight to prune")
        self._weights = {p.name: x for x, p in chosen}
        self._layouts = [p.layout for _, p in chosen]
        self._masks = {p.name: xp.full(p.shape, True, "bool", x) for x, p in chosen}
        self._step = 0
        self._hook = optimizer and _innermost(optimizer).register_step_post_hook(self._after_step)

    def step(self) -> None:
        """Put the pruned weights back to zero, and choose new masks if that is due."""
        if self._hook:
            raise RuntimeError("this Pruner steps with its optimiser, so it would count twice")
        self._advance()

    def remove(self) -> None:
        """Stop following the optimiser. The zeros stay until it moves them."""
        if self._hook:
            self._hook.remove()
        self._hook = None

    def stats(self) -> dict[str, Any]:
        """`step`, `sparsity` and `sparsity_by_tensor`."""
        kept = {name: int(xp.count(mask)) for name, mask in self._masks.items()}
        sizes = {name: mask.numel() for name, mask in self._masks.items()}
        return {"step": self._step} | sparsity_stats(kept, sizes)

    def state_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "step": self._step, "masks": dict(self._masks)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """State that does not fit is refused, and the pruner stays as it was."""
        if state_dict.keys() != self.state_dict().keys():
            raise ValueError(f"this is not a Pruner's state: its keys are {list(state_dict)!r:.80}")
        check_version(state_dict["version"], "the pruner's state")
        saved = state_dict["masks"]
        for name in self._masks | saved:
            found, needed = _mask_of(saved, name), _mask_of(self._masks, name)
            if found != needed:
                raise ValueError(f"for {name}, the state has {found} and the pruner needs {needed}")
        loaded = {name: saved[name].to(mask, copy=True) for name, mask in self._masks.items()}
        self._step, self._masks = int(state_dict["step"]), loaded

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        # GradScaler calls a fused optimiser even when it skips, and leaves this word for it.
        if not getattr(optimizer, "found_inf", False):
            self._advance()

    @torch.no_grad()
    def _advance(self) -> None:
        _modes.refuse_graph_capture()
        self._apply_masks()
        if masks.due(host, self.prune, self._step):
            weights = list(map(_whole, self._weights.values()))
            chosen = masks.choose(xp, self.prune, self._step, weights, self._layouts)
            self._masks = dict(zip(self._weights, chosen, strict=True))
            self._apply_masks()
        self._step += 1

    def _apply_masks(self) -> None:
        for name, weight in self._weights.items():
            mask = self._masks[name] = self._masks[name].to(weight.device)
            part = shards.local(weight, weight)
            torch.where(shards.local(mask, weight), part, part.new_zeros(()), out=part)

    def _pruned(self) -> _Pruned:
        return {name: (weight, self._masks[name]) for name, weight in self._weights.items()}


def to_sparse(source: nn.Module | Optimizer | Pruner) -> dict[str, Tensor]:
    """The pruned weights by name, as COO tensors in their own shapes.

    An optimiser or a pruner gives the weights that its masks keep. A model has no masks, so it
    gives the weights other than zero, of each matrix or kernel that has a zero.
    """
    found = _with_zeros(source) if isinstance(source, nn.Module) else _masked(_innermost(source))
    if not found:
        raise ValueError(f"nothing is pruned in this {type(source).__name__}")
    return {name: _coo(_whole(weight), _whole(mask)) for name, (weight, mask) in found.items()}


def _with_zeros(model: nn.Module) -> _Pruned:
    pairs = zip(*survey(model), strict=True)
    found = {p.name: (x, _whole(x) != 0) for x, p in pairs if p.role != "vector"}
    return {name: (x, mask) for name, (x, mask) in found.items() if not mask.all()}


def _masked(source: object) -> _Pruned:
    if not isinstance(source, Optimizer | Pruner):
        raise WrongType(f"expected a model, or talweg's Optimizer or Pruner, got {type(source)}")
    return source._pruned()


def _coo(weight: Tensor, mask: Tensor) -> Tensor:
    mask = mask.to(weight.device)
    parts = mask.nonzero().T, weight[mask], weight.shape
    return torch.sparse_coo_tensor(
        *parts, device=weight.device, check_invariants=False, is_coalesced=True
    )


def _whole(x: Tensor) -> Tensor:
    return shards.whole(x.detach())


def _innermost(optimizer: Any) -> Any:
    """Accelerate and Lightning hand out wrappers, which have no hooks of their own."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner
    return optimizer


def _mask_of(table: Mapping[str, Tensor], name: str) -> str:
    return f"a mask of shape {tuple(table[name].shape)}" if name in table else "no mask"
