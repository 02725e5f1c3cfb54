"""The architecture, read from the source."""

import ast
import re
from pathlib import Path

import pytest

import talweg as tw

ROOT = Path(tw.__file__).parent
LAYERS = [
    {"__main__"},
    {"cli"},
    {"race", "doctor", "testing"},
    {"__init__"},
    {"keras"},
    {"torch", "jax", "nn"},
    {"snapshot"},
    {"engine"},
    {"recipe"},
    {"rules", "pruning", "clipping", "averaging"},
    {"linalg", "layout", "schedules"},
    {"_config"},
    {"ops", "_extras", "_keras_hook", "_warnings"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
FRAMEWORKS = {"torch", "numba", "triton", "jax", "optax", "flax", "keras", "tensorflow"}
TREES = {
    file.relative_to(ROOT).with_suffix(""): ast.parse(file.read_text(encoding="utf-8"))
    for file in sorted(ROOT.rglob("*.py"))
}


def modules_in(*parts):
    found = [module for module in TREES if module.parts[0] in parts]
    assert found
    return found


def imports(module):
    """The dotted name of all that a module imports at run time, as a list, inside functions too."""
    nodes = [TREES[module]]
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)
        elif isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test):
            nodes += node.orelse
        else:
            nodes += ast.iter_child_nodes(node)


def words(module):
    """The names in a module's code, and its strings of one word."""
    for node in ast.walk(TREES[module]):
        for field in ("id", "attr", "name", "arg", "module", "value"):
            if isinstance(text := getattr(node, field, None), str) and " " not in text:
                yield from re.split(r"\W+", text)


@pytest.mark.parametrize("part", sorted({module.parts[0] for module in TREES}))
def test_imports_run_one_way(part):
    assert part in DEPTH, f"give {part} its place in LAYERS"
    for module in modules_in(part):
        for package, *path in imports(module):
            target = path[0] if path and path[0] in DEPTH else "__init__"
            if package == "talweg" and target != part:
                assert DEPTH[target] > DEPTH[part], f"{module} imports talweg.{target}"


def test_only_drivers_and_backends_import_a_framework():
    for module in TREES:
        backend = module.parts[0] in ("ops", "nn") and module.name.split("_")[0] in FRAMEWORKS
        if not backend and module.parts[0] not in ("torch", "jax", "keras", "race", "testing"):
            assert not FRAMEWORKS & {name[0] for name in imports(module)}, module


def test_no_rule_names_a_framework():
    for module in modules_in("rules"):
        pieces = {piece.lower() for word in words(module) for piece in word.split("_")}
        assert not pieces & (FRAMEWORKS | {"numpy", "np", "jnp", "tf", "framework"}), module


def test_no_driver_names_a_rule():
    rules = [rule for rule in tw.Rule._members.values() if rule.__module__.startswith("talweg.")]
    names = {rule.name for rule in rules} | {rule.__name__ for rule in rules}
    assert {"adamw", "SOAP"} <= names
    for module in modules_in("engine", "torch", "jax", "keras"):
        assert not names & set(words(module)), module
