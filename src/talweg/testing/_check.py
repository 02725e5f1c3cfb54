"""Runs the grid on one rule, in the frameworks that are installed."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec

from talweg._config import WrongType, suggest
from talweg.recipe import Recipe
from talweg.recipe.needs import needs_of
from talweg.rules import Rule
from talweg.testing import _grid
from talweg.testing._runs import start

_PATHS = {"torch": ("torch-fused", "torch-eager"), "jax": ("jax-jit",), "keras": ("keras-xla",)}
_NEEDS = {"torch": ("torch",), "jax": ("jax", "optax"), "keras": ("keras",)}
_IN_FLOAT32 = (_grid.float32_agrees_skips_a_nan_and_resumes_exactly, _grid.state_may_be_in_8_bits)
_IN_FLOAT64 = (
    _grid.float64_agrees_with_numpy,
    _grid.gradients_may_be_absent_late_or_alternating,
    _grid.tensors_may_be_tiny_or_empty,
)


def check_rule(rule: Rule, *, frameworks: Sequence[str] | None = None) -> None:
    """Check that a rule does the same in every framework as it does in NumPy.

    It runs the rule in float64, in float32 and with 8-bit state; under a schedule and a clip; on
    absent and non-finite gradients; on tiny and empty tensors; and through a checkpoint and a
    recipe file. It warns if torch cannot fuse the rule. It cannot know if the maths is what you
    meant, so test that against a reference of your own.

    Args:
        rule: The rule, with settings that move weights of size 1 clearly in 8 steps, such as
            `lr=0.01`.
        frameworks: Some of "torch", "jax" and "keras". By default, all that are installed.

    Raises:
        AssertionError: If a check fails. It names the check and the framework.
        ValueError: If the rule breaks the contract of `Rule`, as an optimiser would.

    Examples:
        >>> tw.testing.check_rule(tw.SGD(lr=0.01), frameworks=["jax"])
    """
    if not isinstance(rule, Rule):
        raise WrongType(f"check_rule takes a rule such as talweg.AdamW(), got {rule!r}")
    if frameworks is None:
        frameworks = [name for name, needs in _NEEDS.items() if all(map(find_spec, needs))]
    frameworks = [frameworks] if isinstance(frameworks, str) else frameworks
    for name in (name for name in frameworks if name not in _PATHS):
        raise ValueError(f"check_rule: unknown framework {name!r}; {suggest(name, _PATHS)}")
    if not frameworks:
        raise ValueError("check_rule needs torch, JAX or Keras to run the rule in")
    needs_of(rule)
    if Rule._members.get(type(rule).name) is type(rule):
        _run(_survives_a_recipe_file, rule, "numpy")
    for framework in frameworks:
        for check, path in _cases(framework):
            _run(check, rule, path)
    if "torch" in frameworks:
        with start("torch-fused", rule, _grid.PARAMS) as training:
            for path in {row.path for row in training.optimizer.explain()}:
                if not path.startswith("fused"):
                    warnings.warn(f"in torch, {rule.title} takes the path {path}", stacklevel=2)


def _cases(framework: str) -> Iterator[tuple[Callable[[Rule, str], None], str]]:
    """Each check with each of a framework's paths. Keras gets float64 only on TensorFlow."""
    checks: Sequence[Callable[[Rule, str], None]] = (*_IN_FLOAT32, *_IN_FLOAT64)
    if framework == "keras":
        import keras

        checks = checks if keras.backend.backend() == "tensorflow" else _IN_FLOAT32
    return ((check, path) for path in _PATHS[framework] for check in checks)


def _run(check: Callable[[Rule, str], None], rule: Rule, path: str) -> None:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Gradients do not exist")
            check(rule, path)
    except Exception as error:
        claim = check.__name__.strip("_").replace("_", " ")
        raise AssertionError(f'{rule.title} fails "{claim}" on {path}: {error}') from error


def _survives_a_recipe_file(rule: Rule, path: str) -> None:
    if (read := Recipe.from_dict(Recipe(rule).to_dict()).rule) != rule:
        raise AssertionError(f"it comes back as {read}")
