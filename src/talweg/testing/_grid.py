"""The checks that every rule must pass on every path. The reference is its own run in NumPy."""

from dataclasses import replace

import numpy as np

from talweg.clipping import Clip
from talweg.ops import host
from talweg.recipe import Recipe
from talweg.rules import Rule
from talweg.schedules import Cosine
from talweg.testing._runs import Table, error, problem, run, start

PARAMS, GRADS = problem(
    {"w": (6, 9), "conv": (6, 3, 2, 2), "embedding": (9, 4), "b": (5,), "s": ()}, steps=8
)

# Only two sets of gradients occur, since each is compiled anew. The blocks all have one shape.
_TURNS = (("steady", "odd"), ("steady", "late", "b"))
_ORDER = (0, 0, 0, 1, 0, 1, 0, 1, 1, 1, 0, 1)
UNEVEN, _FULL = problem(
    dict.fromkeys(["steady", "odd", "late", "absent"], (6, 6)) | {"b": (5,)}, len(_ORDER)
)
SOMETIMES = [{key: x[key] for key in _TURNS[i]} for x, i in zip(_FULL, _ORDER, strict=True)]


def full_recipe(rule: Rule) -> Recipe:
    return Recipe(rule, schedule=Cosine(steps=10, warmup=2), clip=Clip(13.0))


def float64_agrees_with_numpy(rule: Rule, path: str) -> None:
    recipe = full_recipe(rule)
    _near(run(path, recipe, PARAMS, GRADS, "float64"), recipe, PARAMS, GRADS, 1e-8)


def float32_agrees_skips_a_nan_and_resumes_exactly(rule: Rule, path: str) -> None:
    recipe, poisoned = full_recipe(rule), GRADS[0] | {"b": GRADS[0]["b"] * np.nan}
    with start(path, recipe, PARAMS) as training:
        for grads in [*GRADS[:3], poisoned, *GRADS[3:5]]:
            training.step(grads)
        halfway, saved = training.params(), training.save()
        for grads in GRADS[5:]:
            training.step(grads)
        result, stats = training.params(), training.stats()
        _near(result, recipe, PARAMS, GRADS, 1e-3)
        if recipe.averages:
            with start("numpy", recipe, PARAMS, "float64") as reference:
                list(map(reference.step, GRADS))
                _expect(error(training.averaged(), reference.averaged(), PARAMS) < 1e-3, "averages")
        _expect((stats["step"], stats["skipped"], stats["root_failures"]) == (8, 1, 0), stats)
        norm = np.hypot.reduce(np.concatenate([x.ravel() for x in GRADS[-1].values()]))
        rate = recipe.rate(host, rule, 7)
        np.testing.assert_allclose([stats["lr"], stats["grad_norm"]], [rate, norm], rtol=1e-6)

        training.restart(halfway)
        training.load(saved)
        for grads in GRADS[5:]:
            training.step(grads)
        np.testing.assert_equal(training.params(), result, err_msg="after a resume")
        np.testing.assert_equal(training.stats(), stats, err_msg="after a resume")


def gradients_may_be_absent_late_or_alternating(rule: Rule, path: str) -> None:
    result = run(path, rule, UNEVEN, SOMETIMES, "float64")
    _near(result, Recipe(rule), UNEVEN, SOMETIMES, 1e-8)
    np.testing.assert_equal(result["absent"], UNEVEN["absent"], err_msg="without a gradient")


def tensors_may_be_tiny_or_empty(rule: Rule, path: str) -> None:
    odd = {"a": (), "b": (1,), "c": (0,), "d": (0, 4), "e": (1, 1)}
    params, grads = problem(odd | {"w": (4, 4)}, steps=4)
    _near(run(path, rule, params, grads, "float64"), Recipe(rule), params, grads, 1e-8)


def state_may_be_in_8_bits(rule: Rule, path: str) -> None:
    params, grads = problem({"w": (32, 128), "b": (4100,)}, steps=6)
    recipe = Recipe(rule)
    _near(run(path, replace(recipe, state_dtype="int8"), params, grads), recipe, params, grads, 0.2)


def _near(
    result: Table, recipe: Recipe, params: Table, grads: list[Table], tolerance: float
) -> None:
    expected = run("numpy", recipe, params, grads, "float64")
    for name, x in expected.items():
        _expect(bool(np.isfinite(x).all()), f"{name} is not finite, even in NumPy")
        distance = error(result, {name: x}, params)
        _expect(
            distance < tolerance, f"{name} is off NumPy's by {distance:.2g} of the way it moved"
        )


def _expect(holds: bool, message: object) -> None:
    if not holds:
        raise AssertionError(message)
