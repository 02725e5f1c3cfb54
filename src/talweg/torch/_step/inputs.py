"""The numbers of a step, for parameters that may differ in their counts and in their groups.

A count is data. Where the members of a job differ, the rule's `scalars` is called once, on arrays,
and a kernel reads each tensor's numbers from a table.
"""

from collections.abc import Callable, Hashable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch

from talweg.engine import phases, weight_scale
from talweg.engine.phases import Verdict
from talweg.engine.plan import Sharers
from talweg.engine.routing import Route
from talweg.ops import host
from talweg.recipe import Recipe
from talweg.rules.base import Rule, Scalars, State, settings_of
from talweg.schedules import Schedule
from talweg.torch._kernels.trace import Trace
from talweg.torch._step.measurements import Measurements
from talweg.torch._step.sums import Sums

Rules = Callable[[Route], Rule]
"""The rule of each route, with the settings that are now in force."""

_FLAGS = (bool, np.bool_, str)


class Inputs(NamedTuple):
    """Everything that an update takes besides the arrays.

    If it `varies`, any number may be an array with one value for each member of the job.
    With diagnostics on, the update adds its figures to the `measurements`. Narrow state is
    rounded by the `seed`, which each member has for itself. `share` is how far an average
    of the weights moves. `totals` has the results of each call of `xp.totals` that are known so
    far, by member. With `sums`, nothing is updated: the job only adds to those.
    """

    rule: Rule
    c: Scalars
    verdict: Verdict
    varies: bool = False
    measurements: Measurements | None = None
    seed: Any = None
    share: Any = 0.0
    totals: tuple[tuple[Any, ...], ...] = ()
    sums: Sums | None = None

    def form(self) -> tuple[Any, ...]:
        """A key for the compiled program: the inputs' flags, and their other values' types."""
        values = (*vars(self.c).values(), *self.verdict, self.measurements)
        form = tuple([x if isinstance(x, _FLAGS) else type(x) for x in values])
        return (*form, self.sums.of_run, len(self.totals)) if self.sums else form

    def number(self, path: Any) -> Any:
        """The value of an input that `traced` made."""
        if isinstance(path, str):
            return getattr(self, path)
        if path[0] == "totals":
            return self.totals[path[1]][path[2]]
        value = getattr(self[path[0]], path[1])
        return value[path[2]] if path[2:] else value

    def traced(self, trace: Trace) -> "Inputs":
        """These inputs, with an input of the trace in place of each number."""

        def swap(value: Any, *path: Hashable) -> Any:
            if isinstance(value, torch.Tensor):
                return trace.input(path, (), value.dtype == torch.bool)
            if isinstance(value, np.ndarray):
                return trace.input(path, None, value.dtype == bool)
            if isinstance(value, tuple):
                return tuple(swap(x, *path, i) for i, x in enumerate(value))
            if isinstance(value, _FLAGS) or not isinstance(value, Real):
                return bool(value) if isinstance(value, np.bool_) else value
            return trace.input(path, None)

        settings = vars(self.rule) | settings_of(self.rule)
        floats = {k: x for k, x in settings.items() if isinstance(x, float | tuple | np.ndarray)}
        tables = enumerate((floats, vars(self.c), self.verdict._asdict()))
        rule, c, verdict = (
            {k: swap(x, part, k) for k, x in table.items()} for part, table in tables
        )
        parts = self.rule.with_settings(**rule), Scalars(**c), Verdict(**verdict)
        seed, share = trace.input("seed", None), trace.input("share", None)
        return Inputs(
            *parts, self.varies, None, seed, share, swap(self.totals, "totals"), self.sums
        )


class StepInputs:
    """Makes the inputs of each job in one step. `counts` has those of all entries."""

    def __init__(
        self,
        recipe: Recipe,
        rules: Rules,
        step: int,
        counts: list[int],
        run: State,
        verdict: Verdict,
        measurements: Measurements | None,
    ) -> None:
        self._recipe, self._rules, self.step, self.verdict = recipe, rules, step, verdict
        self.counts, self.run, self._measurements = counts, run, measurements
        self._all_equal = not counts or counts.count(counts[0]) == len(counts)
        self._known: dict[object, Inputs] = {}
        self.share = float(recipe.average.share(host, step)) if recipe.average else 0.0
        self.totals: list[np.ndarray] = []
        """For each call of `xp.totals`, a row for each array and a column for each entry."""

    def of(
        self, indices: Sequence[int], routes: Sequence[Route], device: torch.device
    ) -> Inputs | None:
        """The inputs of a job of these entries, given the route of each or one route for all.

        It is None if the entries' numbers differ and the rule's `scalars` cannot take arrays.
        """
        counts = [self.counts[i] for i in (indices[:1] if self._all_equal else indices)]
        same_count = counts.count(counts[0]) == len(counts)
        if same_count and len(routes) == 1:
            return self.of_one(indices[0], routes[0], device)
        rules = list(map(self._rules, routes))
        rule = rules[0].with_settings(**_stacked_settings(rules))
        scheduled = isinstance(rule.lr, Schedule)
        rate = _stacked(list(map(self._rate, rules))) if scheduled else self._rate(rule)
        if self._recipe.auto_rate:
            rate = rate * _stacked([self._auto(route) for route in routes])
        count = counts[0] if same_count else np.array(counts)
        try:
            c = phases.scalars(host, rule, rate, count, self.run)
        except (TypeError, ValueError):  # it branches on a number, or hands one to `math`
            return None
        return Inputs(rule, c, self._verdict_on(device), True, self._measurements, share=self.share)

    def of_one(self, index: int, route: Route, device: torch.device) -> Inputs:
        if (key := (route, self.counts[index], device)) not in self._known:
            rule = self._rules(route)
            rate = self._rate(rule) * self._auto(route)
            c = phases.scalars(host, rule, rate, self.counts[index], self.run)
            verdict, found = self._verdict_on(device), self._measurements
            self._known[key] = Inputs(rule, c, verdict, False, found, share=self.share)
        return self._known[key]

    def of_run(self, sharers: Sharers, route: Route) -> tuple[Rule, Scalars]:
        """The rule and the scalars for `advance_run`, given the route of the first sharer."""
        phases.check_shared(list(map(self._rules, sharers.routes)))
        rate = max(self._rate(self._rules(x)) * self._auto(x) for x in sharers.routes)
        rule, count = self._rules(route), self.counts[sharers.indices[0]]
        return rule, phases.scalars(host, rule, rate, count, self.run)

    def _rate(self, rule: Rule) -> Any:
        rate = self._recipe.rate(host, rule, self.step)
        return rate if type(rate) is np.ndarray and rate.ndim else float(rate)

    def _auto(self, route: Route) -> float:
        return weight_scale.factor(self._recipe, route, self.run)

    def _verdict_on(self, device: torch.device) -> Verdict:
        return Verdict(*[x.to(device) if type(x) is torch.Tensor else x for x in self.verdict])


def _stacked_settings(rules: Sequence[Rule]) -> dict[str, Any]:
    return {key: _stacked([getattr(x, key) for x in rules]) for key in rules[0].setting_types()}


def _stacked(values: list[Any]) -> Any:
    """The common value, or else an array of the numbers."""
    if isinstance(values[0], tuple):
        return tuple(_stacked(list(part)) for part in zip(*values, strict=True))
    differ = isinstance(values[0], float) and values.count(values[0]) < len(values)
    return np.array(values) if differ else values[0]
