"""Spares autograd one of the three copies that it would make of a tied embedding's gradient.

The head's share of that gradient comes first and waits for the embedding's. Autograd adds in place
only to a tensor that is no view, and a `Linear` hands its share on as a transposed view.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

_DEPTH = 3  # from a Linear's output to its transposed weight: a reshape, a product, the transpose


def find(model: nn.Module) -> list[nn.Linear]:
    embeddings = {x.weight for x in model.modules() if type(x) is nn.Embedding}
    return [x for x in model.modules() if type(x) is nn.Linear and x.weight in embeddings]


class AddInPlace:
    """A forward hook that lets autograd add to a tied head's gradient in place."""

    def __call__(self, head: nn.Module, _: object, output: Tensor) -> None:
        if torch.compiler.is_compiling() or not isinstance(output, Tensor):
            return
        nodes: list[Any] = [output.grad_fn] if output.grad_fn else []
        for _ in range(_DEPTH):
            edges = [(node, x) for node in nodes for x, _ in node.next_functions if x]
            for node, following in edges:
                if getattr(following, "variable", None) is head.weight and "TBack" in node.name():
                    node.register_hook(_as_no_view)
            nodes = [following for _, following in edges]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model gets a hook that does nothing, and needs no talweg."""
        return getattr, (nullcontext(), "__exit__")


def _as_no_view(grads: tuple[Tensor | None], _: object) -> tuple[Tensor] | None:
    """The gradient as a tensor that is no view, unless it must stay in a graph of its own."""
    (grad,) = grads
    return None if type(grad) is not Tensor or torch.is_grad_enabled() else (grad.data,)
