"""The base class of presets, which build a recipe from another library's arguments."""

import dataclasses
import re
from typing import Annotated, Any, Self, TypeAlias

from talweg._config import Config, Range
from talweg.ops import framework_of
from talweg.rules import Rule

Negative: TypeAlias = Annotated[float, Range(high=0, ends="()")]

_MODULES = {"contrib", "optim", "optimizers", "optimization", "tf"}
_SYNONYMS = {"pytorch": "torch", "hf": "transformers", "huggingface": "transformers"}


class Preset(Config, family="preset"):
    """A frozen dataclass whose fields are the arguments of another library's optimiser.

    A field that `rule` does not read is either declared `refused`, or has no bearing on the maths.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.__name__ = cls.name  # the name that error messages start with

    def rule(self) -> Rule:
        raise NotImplementedError

    def parts(self) -> dict[str, Any]:
        """The arguments of the recipe."""
        return {"rule": self.rule()}

    def _check(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if "reason" in field.metadata and _differs(value, field.default):
                raise self.refusal(field.name, field.metadata["reason"])

    def refusal(self, key: str, reason: str) -> ValueError:
        return ValueError(f"{self.name}: cannot honour {key}={getattr(self, key)!r:.80}: {reason}")

    @classmethod
    def _member(cls, name: str) -> type[Self]:
        """Find a preset by its name, or by its optimiser's import path: "torch.optim.AdamW"."""
        words = re.findall(r"[a-z\d]+", name.lower())
        path = ".".join(_SYNONYMS.get(word, word) for word in words if word not in _MODULES)
        known = {member.replace("_", "."): member for member in cls._members}
        return super()._member(known.get(path, name))


def _differs(value: Any, default: Any) -> bool:
    """Whether a value is known to differ from its default, which a traced number never is."""
    if isinstance(default, float):
        try:
            return float(value) != default
        except TypeError:
            return framework_of(value) != "jax"
    return value != default


def refused(default: Any, reason: str = "talweg has no such variant") -> Any:
    """The field for an argument that can be reproduced at its default only."""
    return dataclasses.field(default=default, metadata={"reason": reason})
