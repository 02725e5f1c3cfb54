"""Each framework's devices, and a few steps on one of them through talweg's public interface."""

import contextlib
from importlib import import_module
from typing import Any, Protocol

import numpy as np

import talweg as tw
from talweg.doctor.problem import Arrays, Problem
from talweg.engine.report import Explanation


class Framework(Protocol):
    """What the doctor needs of a framework. Building one imports it, so only its worker does."""

    def devices(self) -> dict[str, str]:
        """What each device is, by the framework's name for it."""

    def train(self, recipe: tw.Recipe, problem: Problem, device: str) -> tuple[Arrays, Explanation]:
        """The parameters after the problem's steps, and how the steps were taken."""


class _Torch:
    def __init__(self) -> None:
        self._torch = _load("torch")

    def devices(self) -> dict[str, str]:
        torch = self._torch
        found = {"cpu": f"CPU, {torch.backends.cpu.get_cpu_capability()}"}
        runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        for index in range(torch.cuda.device_count()):
            card = torch.cuda.get_device_properties(index)
            found[f"cuda:{index}"] = (
                f"{card.name}, {card.total_memory / 2**30:.0f} GiB, "
                f"compute capability {card.major}.{card.minor}, {runtime}"
            )
        return found | ({"mps": "Apple GPU"} if torch.backends.mps.is_available() else {})

    def train(self, recipe: tw.Recipe, problem: Problem, device: str) -> tuple[Arrays, Explanation]:
        params = [self._torch.tensor(x, device=device, requires_grad=True) for x in problem.params]
        optimizer = tw.torch.Optimizer(params, recipe, roles={"param*": "hidden"})
        for grads in problem.steps:
            for param, grad in zip(params, grads, strict=True):
                param.grad = self._torch.tensor(grad, device=device)
            optimizer.step()
        return [param.numpy(force=True) for param in params], optimizer.explain()


class _Jax:
    def __init__(self) -> None:
        self._jax = jax = _load("jax")
        devices = jax.local_devices()
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out
            devices = jax.local_devices(backend="cpu") + devices
        self._devices = {f"{device.platform}:{device.id}": device for device in devices}

    def devices(self) -> dict[str, str]:
        return {name: device.device_kind for name, device in self._devices.items()}

    def train(self, recipe: tw.Recipe, problem: Problem, device: str) -> tuple[Arrays, Explanation]:
        jax, optimizer = self._jax, tw.jax.optimizer(recipe)

        def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
            updates, state = optimizer.update(grads, state, params)
            return jax.tree.map(jax.numpy.add, params, updates), state

        with jax.default_device(self._devices[device]):
            params = jax.tree.map(jax.numpy.asarray, problem.params)
            state, compiled = jax.jit(optimizer.init)(params), jax.jit(step)
            for grads in problem.steps:
                params, state = compiled(params, state, grads)
            return [np.asarray(param) for param in params], tw.jax.explain(recipe, params)


class _Keras:
    """The check of Keras, which runs on the device where its backend puts a new variable."""

    def __init__(self) -> None:
        self._keras = _load("keras")

    def devices(self) -> dict[str, str]:
        backend = self._keras.backend.backend()
        place = str(self._keras.Variable([0.0]).value.device)
        what = f"the default device of the {backend} backend"
        if backend == "tensorflow":
            place, config = place.rpartition("device:")[2], import_module(backend).config
            for card in config.get_visible_devices("GPU")[:1]:
                what += f", {config.experimental.get_device_details(card).get('device_name')}"
        return {place: what}

    def train(self, recipe: tw.Recipe, problem: Problem, device: str) -> tuple[Arrays, Explanation]:
        keras, optimizer = self._keras, tw.keras.Optimizer(recipe)
        params = [keras.Variable(x.copy(), dtype="float32") for x in problem.params]
        for grads in problem.steps:
            optimizer.apply([keras.ops.convert_to_tensor(grad) for grad in grads], params)
        return [param.numpy() for param in params], optimizer.explain()


FRAMEWORKS: dict[str, type[Framework]] = {"torch": _Torch, "jax": _Jax, "keras": _Keras}


def _load(name: str) -> Any:
    import_module(f"talweg.{name}")  # first, because it says why an import fails
    return import_module(name)
