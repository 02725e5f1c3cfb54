"""The base of rules that change what another rule does."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from talweg._config import hints
from talweg.layout import Layout, Shape, View
from talweg.ops import Array, Ops
from talweg.rules.base import Rule, Scalars, Slot, State


@dataclass(frozen=True)
class Wrapper(Rule, abstract=True):
    """The base class of rules that change what another rule does, such as `Cautious`.

    It passes every call on to `rule`, so a subclass overrides only `parts` or `update`, and
    `scalars` or `slots` if it needs more of those.

    It has the inner rule's settings beside its own, so `lr` or `betas` in a group or an override
    reach the inner rule. Around a matrix rule, it wraps that rule's companion too.

    Args:
        rule: The inner rule. It must not share the name of an argument with the wrapper.

    Examples:
        >>> @dataclass(frozen=True)
        ... class Halved(tw.rules.Wrapper):
        ...     def parts(self, xp, grad, param, state, c):
        ...         direction, decay, new = self.rule.parts(xp, grad, param, state, c)
        ...         return direction / 2, decay, new
        >>> descend(Halved(tw.SGD(lr=0.1)))
        [[0.8, 1.0], [1.0, 1.05]]
    """

    rule: Rule

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in sorted(self._own_types().keys() & self.rule.setting_types().keys()):
            raise ValueError(f"{self.title}: both rules have the argument {key!r}")
        # Saved state goes by this name, so that of another inner rule is refused.
        object.__setattr__(self, "name", f"{type(self).name}({self.rule.name})")

    def __getattr__(self, key: str) -> Any:
        if "rule" in vars(self) and key in self.rule.setting_types():
            return getattr(self.rule, key)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {key!r}")

    def update(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, State]:
        return self.rule.update(xp, grad, param, state, c)

    def parts(
        self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars
    ) -> tuple[Array, Array, State]:
        return self.rule.parts(xp, grad, param, state, c)

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return self.rule.slots(shape)

    def scalars(self, xp: Ops, step: Array) -> Scalars:
        return self.rule.scalars(xp, step)

    def view(self, layout: Layout) -> View | None:
        return self.rule.view(layout)

    def companion(self) -> Rule | None:
        companion = self.rule.companion()
        return companion and replace(self, rule=companion)

    @property
    def refreshed(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.rule.refreshed

    def observe(self, xp: Ops, grad: Array, state: State, c: Scalars) -> State:
        return self.rule.observe(xp, grad, state, c)

    def refresh(self, xp: Ops, state: State, c: Scalars) -> tuple[State, Array]:
        return self.rule.refresh(xp, state, c)

    @property
    def shared_settings(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.rule.shared_settings

    def run_slots(self) -> dict[str, float]:
        return self.rule.run_slots()

    def summands(self, xp: Ops, grad: Array, param: Array, state: State, c: Scalars) -> State:
        return self.rule.summands(xp, grad, param, state, c)

    def advance_run(self, xp: Ops, sums: State, c: Scalars) -> State:
        return self.rule.advance_run(xp, sums, c)

    @property
    def reads_param(self) -> bool:
        return self.rule.reads_param

    @property
    def title(self) -> str:
        return f"{type(self).__name__}({self.rule.title})"

    def precision_for(self, dtype: str, accelerated: bool) -> str:
        return self.rule.precision_for(dtype, accelerated)

    def setting_types(self) -> Mapping[str, Any]:
        return {**self.rule.setting_types(), **self._own_types()}

    def with_settings(self, **settings: Array) -> Self:
        own = {key: settings.pop(key) for key in self._own_types() if key in settings}
        return super().with_settings(rule=self.rule.with_settings(**settings), **own)

    def with_checked_settings(self, **settings: Any) -> Self:
        own = {key: settings.pop(key) for key in self._own_types() if key in settings}
        return replace(self, rule=self.rule.with_checked_settings(**settings), **own)

    def _own_types(self) -> dict[str, Any]:
        return {key: hint for key, hint in hints(type(self)).items() if key != "rule"}
