"""Inverse fourth roots by each method, against the float64 SVD that Shampoo used to rely on."""

import functools
import inspect
import typing

import torch

from benchmarks.timing import at_least, interleave, show
from talweg.linalg import inverse_root
from talweg.linalg.roots import Method

DEFAULT = inspect.signature(inverse_root).parameters["method"].default
P = 4


def matrix(n: int, condition: float) -> torch.Tensor:
    """A float32 matrix with eigenvalues spread evenly in the logarithm."""
    basis = torch.linalg.qr(torch.randn(n, n, generator=torch.Generator().manual_seed(0)))[0]
    return (basis * condition ** -torch.linspace(0, 1, n)) @ basis.T


def residual(root: torch.Tensor, a: torch.Tensor) -> float:
    """‖HᵖA − I‖, taken in float64."""
    return (root.double().matrix_power(P) @ a.double() - torch.eye(len(a))).norm().item()


def main() -> None:
    rows = []
    for n in (128, 256, 512):
        a = matrix(n, 1e4)
        methods = typing.get_args(Method)
        solvers = {name: functools.partial(inverse_root, a, P, method=name) for name in methods}
        times = interleave(solvers, rounds=7)
        for name, solve in solvers.items():
            ratio = times["svd"] / times[name]
            shown = at_least(ratio, 3) if (n, name) == (256, DEFAULT) else f"{ratio:.2f}"
            rows.append([n, name, times[name], shown, f"{residual(solve().root, a):.1e}"])
    title = f"inverse_root(a, {P}) in torch: float32, condition 1e4, its own residual included"
    show(title, ["n", "method", "ms", "speed-up over svd (float64)", "residual"], rows)


if __name__ == "__main__":
    main()
