"""An optimiser's settings as a pytree, so that equal settings share one compiled step."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax

from talweg._config import Config
from talweg.engine.parameters import Hints
from talweg.ops import Array
from talweg.ops.jax import xp
from talweg.recipe import Recipe

AxisName: TypeAlias = Hashable | tuple[Hashable, ...] | None


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class Settings:
    """The arguments of `talweg.jax.optimizer`, as a pytree.

    Its leaves are the arrays that `optax.inject_hyperparams` has put in the recipe. The rest is
    static.
    """

    recipe: Recipe
    hints: Hints
    axis_name: AxisName
    warn: bool
    diagnostics: bool

    def widened(self) -> "Settings":
        """These settings with any injected numbers in the widest float type.

        They arrive in the parameters' type, in which 1 − β would be rounded.
        """
        return jax.tree.map(xp.real, self)

    def tree_flatten(self) -> tuple[list[Array], "Settings"]:
        arrays = []

        def take(x: object) -> object:
            if not isinstance(x, jax.Array):
                return x
            arrays.append(x)
            return ...

        return arrays, dataclasses.replace(self, recipe=_mapped(take, self.recipe))

    @classmethod
    def tree_unflatten(cls, hollow: "Settings", arrays: Sequence[Array]) -> "Settings":
        remaining = iter(arrays)
        recipe = _mapped(lambda x: next(remaining) if x is ... else x, hollow.recipe)
        return dataclasses.replace(hollow, recipe=recipe)


def _mapped(function: Callable[[object], object], setting: Any) -> Any:
    """A copy with `function` applied to each number in it, and without the checks."""
    if isinstance(setting, Config):
        copied = copy.copy(setting)
        for field in dataclasses.fields(setting):
            vars(copied)[field.name] = _mapped(function, getattr(setting, field.name))
        return copied
    if isinstance(setting, tuple):
        return tuple(_mapped(function, x) for x in setting)
    if isinstance(setting, Mapping):
        return {key: _mapped(function, x) for key, x in setting.items()}
    return function(setting)
