"""Pruning for people who keep their own optimiser, and the export of pruned weights."""

from collections.abc import Iterable, Mapping
from functools import partial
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
from talweg.torch._distributed.collectives import Collectives
from talweg.torch._optimizer import Optimizer
from talweg.torch._parameters import survey
from talweg.torch._sparsity import NonzeroCounts
from talweg.torch._step.masks import Choice


class Pruner:
    """Prunes a model under any optimiser, with the timing and the masks of `Recipe(prune=...)`.

    Args:
        model: A model, or its named parameters. Of a sharded model, each rank holds whole masks and
            gathers the weights to choose them.
        prune: How much to prune, and when.
        optimizer: The pruner steps after each of its steps, except one that a `GradScaler` skips,
            and leaves frozen weights dense. Without one, call `step` after each update.
        layouts: What each axis of a parameter means, by name pattern, as for `Optimizer`.
        roles: What a matrix is, by name pattern, as for `Optimizer`.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> pruner = tw.torch.Pruner(model, tw.Prune(0.75), optimizer)
        >>> optimizer.step()
        >>> pruner.stats()
        {'step': 1, 'sparsity': 0.75, 'sparsity_by_tensor': {'0.weight': 0.75}}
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
        self._nonzero = NonzeroCounts(self._weights, Collectives.find(None, weights))
        self._hooks: list[Any] = []
        if optimizer:
            inner = _innermost(optimizer)
            self._hooks.append(inner.register_step_pre_hook(self._inherit_zeros))
            self._hooks.append(inner.register_step_post_hook(self._after_step))
        elif not any(x.is_meta for x in weights):  # it will not see them again before an update
            self._inherit_zeros()

    def step(self) -> None:
        """Put the pruned weights back to zero, and choose new masks if that is due."""
        if self._hooks:
            raise RuntimeError("this Pruner steps with its optimiser, so it would count twice")
        self._advance()

    def remove(self) -> None:
        """Stop following the optimiser. The zeros stay until it moves them."""
        while self._hooks:
            self._hooks.pop().remove()

    def stats(self) -> dict[str, Any]:
        """The `step`, and the share of zeros as `sparsity` and as `sparsity_by_tensor`."""
        sizes = {name: mask.numel() for name, mask in self._masks.items()}
        return {"step": self._step} | sparsity_stats(self._nonzero.read(), sizes)

    def state_dict(self) -> dict[str, Any]:
        """The step and the masks, to save beside the optimiser's state."""
        return {"version": FORMAT_VERSION, "step": self._step, "masks": dict(self._masks)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from saved state. If that does not fit, it is refused and nothing changes.

        Args:
            state_dict: What `state_dict()` gave.
        """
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

    def __getstate__(self) -> dict[str, Any]:
        return {key: x for key, x in vars(self).items() if key != "_nonzero"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore from a pickle. One of format 1 has a single `_hook`, or None, for `_hooks`."""
        vars(self).update({"_hooks": list(filter(None, [state.pop("_hook", None)]))} | state)
        weights = list(self._weights.values())
        self._nonzero = NonzeroCounts(self._weights, Collectives.find(None, weights))

    @torch.no_grad()
    def _inherit_zeros(self, *_: object) -> None:
        if self._step == 0 and masks.inherits(self.prune):
            self._choose(partial(masks.inherit, xp, self.prune))

    def _choose(self, choice: Choice) -> None:
        weights = list(map(_whole, self._weights.values()))
        self._masks = dict(zip(self._weights, choice(weights, self._layouts), strict=True))

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        # GradScaler calls a fused optimiser even when it skips, and leaves this word for it.
        if not getattr(optimizer, "found_inf", False):
            self._advance()

    @torch.no_grad()
    def _advance(self) -> None:
        _modes.refuse_graph_capture()
        self._apply_masks()
        if masks.due(host, self.prune, self._step):
            self._choose(partial(masks.choose, xp, self.prune, self._step))
            self._apply_masks()
        self._nonzero.count_shards()
        self._step += 1

    def _apply_masks(self) -> None:
        for name, weight in self._weights.items():
            mask = self._masks[name] = self._masks[name].to(weight.device)
            part = shards.local(weight, weight)
            torch.where(shards.local(mask, weight), part, part.new_zeros(()), out=part)

    def _pruned(self) -> dict[str, Tensor]:
        return self._weights


def to_sparse(source: nn.Module | Optimizer | Pruner) -> dict[str, Tensor]:
    """The pruned weights by name, as sparse COO tensors in their own shapes.

    Args:
        source: talweg's optimiser or pruner, which gives the parameters that it prunes. Or a model,
            which gives each matrix or kernel that has a zero.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> tw.torch.Pruner(model, tw.Prune(0.75)).step()
        >>> tw.torch.to_sparse(model)["0.weight"].values().shape
        torch.Size([8])
    """
    if isinstance(source, nn.Module):
        pairs = zip(*survey(source), strict=True)
        found = {p.name: x for x, p in pairs if p.role != "vector" and not _whole(x).all()}
    elif isinstance(inner := _innermost(source), Optimizer | Pruner):
        found = inner._pruned()
    else:
        raise WrongType(f"expected a model, or talweg's Optimizer or Pruner, got {type(inner)}")
    if not found:
        raise ValueError(f"nothing is pruned in this {type(source).__name__}")
    return {name: _coo(_whole(weight)) for name, weight in found.items()}


def _coo(weight: Tensor) -> Tensor:
    kept = weight != 0
    parts = kept.nonzero().T, weight[kept], weight.shape
    return torch.sparse_coo_tensor(
        *parts, device=weight.device, check_invariants=False, is_coalesced=True
    )


def _whole(x: Tensor) -> Tensor:
    return shards.whole(x.detach())


def _innermost(optimizer: Any) -> Any:
    """The optimiser inside any wrappers of Accelerate or Lightning, which have no hooks."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner
    return optimizer


def _mask_of(table: Mapping[str, Tensor], name: str) -> str:
    return f"a mask of shape {tuple(table[name].shape)}" if name in table else "no mask"
