"""Parameters with gradients for the torch benchmarks, on a CUDA device when there is one."""

import warnings
from collections.abc import Callable, Mapping

import torch

from benchmarks import timing
from benchmarks.shapes import Shapes

warnings.filterwarnings("ignore", ".* came without names")  # every matrix here is a hidden one

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WHERE = (
    torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{torch.get_num_threads()} threads"
)


def parameters(shapes: Shapes) -> list[torch.Tensor]:
    torch.manual_seed(0)
    params = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes.values()]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def with_fresh_gradients(optimizer: torch.optim.Optimizer, count: int = 10) -> Callable[[], None]:
    """A step that cycles through gradients, so that a matrix rule's statistics have full rank."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    torch.manual_seed(1)
    pool = [[torch.randn_like(param) for param in params] for _ in range(count)]

    def step() -> None:
        pool.append(pool.pop(0))
        for param, grad in zip(params, pool[0], strict=True):
            param.grad = grad
        optimizer.step()

    return step


def interleave(contestants: Mapping[str, Callable[[], object]], **turns: int) -> dict[str, float]:
    wait = torch.cuda.synchronize if DEVICE.type == "cuda" else lambda: None
    return timing.interleave(contestants, wait=wait, **turns)
