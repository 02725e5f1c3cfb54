"""Rules by the names that a command line gives them, such as "muon" and "cautious(muon)"."""

import re
from collections.abc import Mapping

from talweg.rules.base import Rule
from talweg.rules.wrapper import Wrapper


def named_rule(text: str, known: Mapping[str, Rule]) -> Rule | None:
    """The rule that `text` names, with its settings from `known` or else its defaults.

    It is None if there is no such rule. A wrapper that is named alone goes around AdamW. A user's
    class that has taken a built-in name does not get the built-in's settings.
    """
    if not (match := re.fullmatch(r"([^()]+)(?:\((.+)\))?", text.lower())):
        return None
    name, inner = match.groups()
    if (kind := {key.lower(): x for key, x in Rule._members.items()}.get(name)) is None:
        return None
    if not issubclass(kind, Wrapper):
        return None if inner else known[name] if type(known.get(name)) is kind else kind()
    wrapped = named_rule(inner or "adamw", known)
    if wrapped is None:
        return None
    tuned = known.get(f"{name}({wrapped.name})")
    return tuned if type(tuned) is kind else kind(wrapped)
