"""Builds the model that a command line names on the meta device, where no weight is allocated."""

import difflib
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from talweg._extras import needs_library
from talweg.race.loading import describe, load_object
from talweg.race.workload import Workload

_CLASS = re.compile(r"[A-Z][A-Za-z0-9_]*")
_ON_THE_HUB = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)")
# A config may name a kernel on the hub for these, and building the model would fetch and run it.
_PLAIN_CODE = {"attn_implementation": "eager", "experts_implementation": "eager"}


def load_model(reference: str, architecture: str | None = None) -> Any:
    """What `FILE.py:FUNCTION` makes, or else a transformers model from its config alone.

    `architecture` names a class of transformers to build in place of the one in the config.
    """
    path = Path(reference).expanduser()
    if path.suffix == ".py":
        raise ValueError(f"name the function that makes the model, as in {reference}:make")
    if ":" in reference and not path.exists():
        if architecture:
            raise ValueError(f"--architecture is for a transformers config, not for {reference}")
        return _from_code(reference)
    with needs_library("transformers", "a model that is not given as FILE.py:FUNCTION"):
        import transformers  # noqa: F401
    if path.exists():
        return _from_config(_read_config(path), architecture, reference)
    if _CLASS.fullmatch(reference):
        cls = _model_class(reference)
        with _explained(f"{reference} has no default config"):
            config = cls.config_class(**_PLAIN_CODE)
        return _from_config(config, architecture or reference, reference)
    if not _ON_THE_HUB.fullmatch(reference):
        raise ValueError(f"{reference}: no such file or folder")
    return _from_config(_read_config(reference), architecture, reference)


def _from_code(reference: str) -> Any:
    make = load_object(reference)
    if isinstance(make, torch.nn.Module) or not callable(make):
        raise ValueError(
            f"{reference} must be a function that makes the model, got {type(make).__name__}"
        )
    with _explained(f"{reference} failed on the meta device"), torch.device("meta"):
        made = make()
        return made.model() if isinstance(made, Workload) else made


def _read_config(source: Path | str) -> Any:
    """Read a transformers config from a file, a folder, or a name on the hub."""
    from transformers import CONFIG_MAPPING, AutoConfig, PretrainedConfig

    if isinstance(source, Path) and source.is_dir() and not (source / "config.json").is_file():
        raise ValueError(f"{source} has no config.json")
    problem = f"cannot read the config of {source}"
    if isinstance(source, str):
        problem = f"{source} is no file or folder, and the hub gave no config for it"
    with _explained(problem):
        settings, _ = PretrainedConfig.get_config_dict(source)
    if "auto_map" in settings and settings.get("model_type") not in CONFIG_MAPPING:
        raise ValueError(_needs_own_code(source))
    with _explained(problem):
        return AutoConfig.from_pretrained(source, trust_remote_code=False, **_PLAIN_CODE)


def _from_config(config: Any, architecture: str | None, reference: str) -> torch.nn.Module:
    cls = _model_class(architecture) if architecture else _class_for(config, reference)
    if not isinstance(config, cls.config_class):
        raise ValueError(
            f"{cls.__name__} takes a {cls.config_class.__name__}, and {reference} has a "
            + type(config).__name__
        )
    if getattr(config, "quantization_config", None):
        warnings.warn(f"{reference} is quantised, and is counted as if it were not", stacklevel=3)
    with _explained(f"cannot build {cls.__name__}"), torch.device("meta"):
        model = cls(config)
        return model.to(config.dtype) if getattr(config, "dtype", None) else model


def _class_for(config: Any, reference: str) -> Any:
    import transformers

    if config.architectures:
        if hasattr(config, "auto_map") and not hasattr(transformers, config.architectures[0]):
            raise ValueError(_needs_own_code(reference))
        return _model_class(config.architectures[0])
    for classes in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in classes and isinstance(cls := classes[type(config)], type):
            warnings.warn(
                f"{reference} names no architecture, so this is {cls.__name__}; choose another "
                "with --architecture",
                stacklevel=4,
            )
            return cls
    raise ValueError(f"{reference} names no architecture; give one with --architecture")


def _model_class(name: str) -> Any:
    import transformers

    known = transformers.__all__  # type: ignore[attr-defined]  # dir() takes a second
    if name not in known:
        near = difflib.get_close_matches(name, known, n=1)  # there are too many to list
        advice = f"did you mean {near[0]!r}?" if near else "nor is there a file of that name"
        raise ValueError(f"transformers has no class {name!r}; {advice}")
    with _explained(f"cannot import {name}"):
        cls = getattr(transformers, name)
        is_model = isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)
    if not is_model or cls.config_class is None:
        raise ValueError(f"{name} is not the class of a model, as LlamaForCausalLM is")
    return cls


def _needs_own_code(source: Path | str) -> str:
    return (
        f"{source} needs code from its own repository, which talweg does not run; if you trust it, "
        "build the model in a FILE.py:FUNCTION"
    )


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    """Turn whatever others' code raises into a ValueError of one line, for the command line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise ValueError(f"{problem}: {describe(error)}") from error
