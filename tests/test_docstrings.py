"""Every public name is in the reference, with its arguments and an example that runs."""

import ast
import doctest
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

import talweg as tw

REFERENCE = Path(__file__).parents[1] / "docs" / "reference"
PARTS = ("schedules", "linalg", "nn", "rules", "race", "testing", "torch", "jax", "keras")
MODULES = [tw, *(import_module(f"talweg.{part}") for part in PARTS)]


def public_names():
    """Each public object by its dotted name. One that is exported twice goes by the shorter."""
    found = {}
    for module in MODULES:
        for name in module.__all__:
            thing = getattr(module, name)
            if not inspect.ismodule(thing) and not any(thing is x for x in found.values()):
                found[f"{module.__name__}.{name}"] = thing
    return found


def reference():
    """The names that the pages show, each with the members that are listed for it."""
    text = "\n".join(page.read_text(encoding="utf-8") for page in REFERENCE.glob("*.md"))
    entries = re.findall(r"^::: (\S+)\n((?: +.*\n)*)", text, re.MULTILINE)
    listed = {name: re.search(r"members: \[(.*?)\]", x, re.DOTALL) for name, x in entries}
    return {name: re.findall(r"\w+", found[1]) if found else [] for name, found in listed.items()}


PUBLIC, SHOWN = public_names(), reference()
each_name = pytest.mark.parametrize("name", PUBLIC)


def is_alias(thing):
    """Whether this only names a type from elsewhere, as `Rate` and `Scalars` do."""
    is_definition = inspect.isclass(thing) or inspect.isfunction(thing)
    return not (is_definition and thing.__module__.startswith("talweg"))


def docstring(name):
    if is_alias(PUBLIC[name]):
        return docstring_of_alias(*name.rsplit(".", 1))
    return inspect.cleandoc(PUBLIC[name].__doc__ or "")  # its own, and not an inherited one


def docstring_of_alias(module, name):
    """Python drops the string after an assignment, so follow the imports to it in the source."""
    body = ast.parse(inspect.getsource(import_module(module))).body
    for node, after in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.ImportFrom) and name in [x.name for x in node.names]:
            return docstring_of_alias(node.module, name)
        if re.match(rf"{name}\b", ast.unparse(node)) and isinstance(after, ast.Expr):
            return inspect.cleandoc(after.value.value)
    return ""


def methods(name):
    """Those that the reference lists, and all but the hooks of a driver's own classes."""
    owner = PUBLIC[name]
    if not inspect.isclass(owner) or is_alias(owner):
        return {}
    keys = set(SHOWN.get(name, ()))
    if name.split(".")[1] in ("torch", "keras", "Snapshot"):
        keys |= {key for key in vars(owner) if not key.startswith(("_", "on_", "get_lr"))}
    members = {key: getattr(owner, key) for key in sorted(keys)}
    return {key: x for key, x in members.items() if callable(x)}


def arguments(thing):
    """A class's `__new__` may take anything, and leave the arguments to `__init__`."""
    if inspect.isclass(thing) and not issubclass(thing, tuple):
        thing = thing.__init__
        if is_alias(thing):  # that of `object`, or of a framework's base class
            return []
    return [key for key in inspect.signature(thing).parameters if key != "self"]


def described(text):
    """The names in the `Args:` section."""
    section = re.search(r"^Args:\n((?: +.+\n?)+)", text, re.MULTILINE)
    return re.findall(r"^ {4}\**(\w+): \S", section[1], re.MULTILINE) if section else []


def test_the_reference_shows_the_public_names_and_no_others():
    assert sorted(SHOWN) == sorted(PUBLIC)


@each_name
def test_every_argument_is_described(name):
    thing = PUBLIC[name]
    assert described(docstring(name)) == ([] if is_alias(thing) else arguments(thing))
    for key, method in methods(name).items():
        assert method.__doc__, f"{key} has no docstring"
        assert described(inspect.getdoc(method)) == arguments(method), key


@pytest.fixture
def namespace(scratch_namespace):
    """With what the reference's front page defines."""
    front = (REFERENCE / "index.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", front, re.DOTALL)), scratch_namespace)
    return scratch_namespace


@each_name
def test_there_is_an_example_and_it_runs(name, namespace):
    text = docstring(name)
    assert re.search(r"^Examples:\n(?s:.*)>>> ", text, re.MULTILINE)
    text = "\n\n".join([text, *(inspect.getdoc(x) or "" for x in methods(name).values())])
    test = doctest.DocTestParser().get_doctest(text, namespace, name, None, None)
    flags, failures = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE, []
    doctest.DocTestRunner(verbose=False, optionflags=flags).run(test, out=failures.append)
    assert not failures, "".join(failures)
