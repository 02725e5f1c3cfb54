"""Lets `keras.saving.load_model` find talweg's classes after a plain `import talweg`.

Keras looks a class up by its registered name and imports nothing itself. So once Keras is imported,
before talweg or after, it is given stand-ins that import the real classes when a file names them.
"""

import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_NAMES = ("talweg>Optimizer", "talweg>LearningRate")


def install() -> None:
    if keras := sys.modules.get("keras"):
        _register(keras)
    else:
        sys.meta_path.insert(0, _Watcher())


class _StandIn:
    def __init__(self, name: str, registry: Mapping[str, Any]) -> None:
        self._name, self._registry = name, registry

    def from_config(self, config: Mapping[str, Any]) -> Any:
        import_module("talweg.keras")  # which registers the real class in place of this
        return self._registry[self._name].from_config(config)


class _Watcher:
    """Finds Keras where the other finders do, and calls `_register` once it has been run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "keras":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register(module)


def _register(keras: Any) -> None:
    saving = getattr(keras, "saving", None)  # absent from old and from half-imported Keras
    registry = saving.get_custom_objects() if saving else {}
    for name in _NAMES:
        registry.setdefault(name, _StandIn(name, registry))
