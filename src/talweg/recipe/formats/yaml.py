"""YAML, by PyYAML's parser. Its constructors, which guess types and can run code, are not used."""

import functools
import re
from collections.abc import Iterable
from typing import Any

from talweg._config import comma_error
from talweg._extras import needs_library
from talweg.recipe.formats.base import MAX_BYTES, MAX_DEPTH, TOO_DEEP, syntax_error, unique_table

with needs_library("yaml", "reading or writing YAML"):
    import yaml

_YAML_TAGS = {f"tag:yaml.org,2002:{x}" for x in ("map", "seq", "str", "int", "float", "bool")}


class _ShallowLoader(yaml.BaseLoader):
    """A loader that stops at too many open brackets, over which PyYAML takes quadratic time."""

    def fetch_flow_collection_start(self, token: Any) -> None:
        if self.flow_level == MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        super().fetch_flow_collection_start(token)


def parse(text: str) -> Any:
    try:
        root = yaml.compose(text, _ShallowLoader)
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if "alias" in problem:
            problem += "; a pattern that starts with * needs quotes"
        if "'\\t'" in problem:
            problem += "; YAML is indented with spaces, not tabs"
        number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise syntax_error(text, number, problem) from None
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None

    @functools.cache
    def expanded_size(node: yaml.Node, depth: int) -> int:
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + 1
        if depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        paired = isinstance(node, yaml.MappingNode)
        children = [child for pair in node.value for child in pair] if paired else node.value
        return 1 + sum(expanded_size(child, depth + 1) for child in children)

    if root is None:
        raise ValueError("the file is empty")
    if expanded_size(root, 1) > MAX_BYTES:
        raise ValueError("larger than 1 MB once its aliases are expanded")
    return _from_node(root)


def dump(table: dict[str, Any]) -> str:
    return yaml.safe_dump(table, sort_keys=False)


def _from_node(node: yaml.Node) -> Any:
    line = node.start_mark.line + 1
    if node.tag not in _YAML_TAGS:
        raise ValueError(f"line {line}: a recipe is plain data, and cannot have the tag {node.tag}")
    if isinstance(node, yaml.ScalarNode):
        return None if not node.style and node.value.lower() in ("", "~", "null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_from_node(item) for item in node.value]

    pairs: list[tuple[str, Any]] = []
    inherited: dict[str, Any] = {}
    for key, value in _table_nodes(node):
        item = _from_node(value)
        if key.value == "<<" and not key.style:
            for parent in item if isinstance(item, list) else [item]:
                if not isinstance(parent, dict):
                    raise ValueError(f"line {line}: << merges tables, got {parent!r:.80}")
                inherited |= {name: x for name, x in parent.items() if name not in inherited}
        elif item is None and pairs and re.fullmatch(r"\d[\d_eE+-]*", key.value):
            # In braces, `lr: 0,001` is the key lr and then the key 001.
            raise comma_error(pairs[-1][0], f"{pairs[-1][1]},{key.value}")
        else:
            pairs.append((key.value, item))
    own = unique_table(pairs)
    return own | {name: x for name, x in inherited.items() if name not in own}


def _table_nodes(node: yaml.Node) -> Iterable[tuple[yaml.ScalarNode, yaml.Node]]:
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode) or key.tag not in _YAML_TAGS:
            raise ValueError(f"line {key.start_mark.line + 1}: a key must be plain text")
        yield key, value
