"""Lists talweg's public names with their arguments, and the command line's flags.

Run on a release, it prints the record that test_public_surface.py holds later releases to:

    PYTHONPATH=RELEASE/src python tests/public_surface.py > tests/fixtures/surface.json
"""

import inspect
import json
from importlib import import_module

PARTS = ("schedules", "linalg", "nn", "rules", "race", "torch", "jax", "keras")
MODULES = ("talweg", *(f"talweg.{part}" for part in PARTS))
REQUIRED = "required"


def arguments(function):
    """[name, kind, default] for each argument, or None if this is not something to call."""
    if not callable(function) or not _is_ours(function):
        return None
    try:
        parameters = inspect.signature(_constructor(function)).parameters.values()
    except ValueError:  # a class that keeps a constructor written in C
        return None
    return [[p.name, p.kind.name, _default(p)] for p in parameters]


def find(dotted):
    """The public object of this name, such as "talweg.torch:Optimizer.step"."""
    module, _, path = dotted.partition(":")
    found, names = import_module(module), path.split(".")
    assert names[0] in found.__all__, f"{module}.__all__ lacks {names[0]}"
    for name in names:
        found = None if name in _fields(found) else getattr(found, name)
    return found


def commands():
    """For each command, its positional arguments in order and its flags, with their defaults."""
    import typer

    from talweg.cli import app

    root = typer.main.get_command(app)
    return {
        name: {
            flag: [p.param_type_name, p.nargs, p.multiple, p.required, str(p.default)]
            for p in command.params
            for flag in (*p.opts, *p.secondary_opts)
        }
        for name, command in {"talweg": root, **root.commands}.items()
    }


def _names():
    for module in MODULES:
        for name in import_module(module).__all__:
            yield f"{module}:{name}"
            if inspect.isclass(cls := find(f"{module}:{name}")):
                own = {key for base in cls.__mro__ if _is_ours(base) for key in vars(base)}
                members = sorted(key for key in own | _fields(cls) if not key.startswith("_"))
                yield from (f"{module}:{name}.{member}" for member in members)


def _fields(cls):
    return set(getattr(cls, "__dataclass_fields__", ())) if inspect.isclass(cls) else set()


def _is_ours(thing):
    return getattr(thing, "__module__", "").startswith("talweg")


def _constructor(function):
    """A class's `__new__` may take anything, and leave the arguments to `__init__`."""
    initialised = inspect.isclass(function) and inspect.isfunction(function.__init__)
    return function.__init__.__get__(function) if initialised else function


def _default(parameter):
    if parameter.default is parameter.empty:
        return REQUIRED
    return repr(parameter.default).partition(" at 0x")[0]


if __name__ == "__main__":
    record = {name: arguments(find(name)) for name in _names()} | {"commands": commands()}
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
    print("{", ",\n".join(lines), "}", sep="\n")
