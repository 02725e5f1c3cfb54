"""Plain tables to and from YAML, JSON and TOML files, in bounded time and without running code.

Numerals stay text wherever the format allows it, so that one place reads them, and that place
knows which type each key wants. YAML 1.1's own readings (`010` is 8, `1:30` is 90, `1e-3` is a
string, the key `no` is false) therefore never apply.
"""

import contextlib
import functools
import json
import os
import re
import shutil
import tomllib
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w
import yaml

from talweg._config import comma_error, suggest

MAX_BYTES = 1_000_000
MAX_DEPTH = 32

_TOO_DEEP = f"nested more than {MAX_DEPTH} deep"
_YAML_TAGS = {f"tag:yaml.org,2002:{x}" for x in ("map", "seq", "str", "int", "float", "bool")}
_TOML_TEXT = re.compile(
    r'''"""(?:\\.|.)*?(?:"{3,5}|\Z)|"(?:\\.|[^"\n])*"?|'''
    r"""'''.*?(?:'{3,5}|\Z)|'[^'\n]*'?|#[^\n]*""",
    re.DOTALL,
)


def read(path: Path) -> Any:
    """The file's contents as dicts, lists and scalars. A fault in them is a ValueError."""
    parse = _format(path).parse
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError("larger than 1 MB")
    text = _decode(data)
    if not text.strip():
        raise ValueError("the file is empty")
    try:
        table = parse(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    _check_depth(table)
    return table


def write(path: Path, table: dict[str, Any]) -> None:
    """Replace the file in one move, so that it is never seen half written."""
    data = _format(path).dump(table).encode()
    target = path.resolve()  # write through a symbolic link
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _decode(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not Unicode text; save the file as UTF-8") from None
    return re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")  # as web pages have


def _check_depth(value: Any, depth: int = 1) -> None:
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, depth + 1)


def _table(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    table = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} is repeated")
        table[key] = value
    return table


def _syntax_error(text: str, number: int, problem: str) -> ValueError:
    """A parser's complaint with the line that it is about, or a better one if we see the cause."""
    line = text.split("\n")[number - 1].strip()[:200]
    if found := re.search(r"""(\w+)["']?\s*[:=]\s*([-+]?\d+(,\d+)+([eE][-+]?\d+)?)""", line):
        problem += f" ({comma_error(found[1], found[2])})"
    return ValueError(f"line {number}, `{line}`: {problem}")


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_table, parse_float=str)
    except json.JSONDecodeError as error:
        raise _syntax_error(text, error.lineno, error.msg) from None


def _parse_toml(text: str) -> Any:
    # tomllib takes quadratic time and memory over a long dotted key.
    if re.search(rf"(?:\.[\w \t-]++){{{MAX_DEPTH}}}", _TOML_TEXT.sub("_", text)):
        raise ValueError(_TOO_DEEP)
    try:
        return tomllib.loads(text, parse_float=str)
    except tomllib.TOMLDecodeError as error:
        problem, _, place = str(error).rpartition(" (at ")
        found = re.match(r"line (\d+)", place)
        number = int(found[1]) if found else text.rstrip().count("\n") + 1
        if re.match("Cannot (overwrite|declare)|Duplicate", problem):
            problem = f"a key is repeated ({problem})"
        raise _syntax_error(text, number, problem) from None


class _ShallowLoader(yaml.BaseLoader):
    """The scanner takes quadratic time over open brackets, so it stops at the limit."""

    def fetch_flow_collection_start(self, token: Any) -> None:
        if self.flow_level == MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        super().fetch_flow_collection_start(token)


def _parse_yaml(text: str) -> Any:
    try:
        root = yaml.compose(text, _ShallowLoader)
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if "alias" in problem:
            problem += "; a pattern that starts with * needs quotes"
        if "'\\t'" in problem:
            problem += "; YAML is indented with spaces, not tabs"
        number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise _syntax_error(text, number, problem) from None
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None

    @functools.cache
    def expanded_size(node: yaml.Node, depth: int) -> int:
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + 1
        if depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        paired = isinstance(node, yaml.MappingNode)
        children = [child for pair in node.value for child in pair] if paired else node.value
        return 1 + sum(expanded_size(child, depth + 1) for child in children)

    if root is None:
        raise ValueError("the file is empty")
    if expanded_size(root, 1) > MAX_BYTES:
        raise ValueError("larger than 1 MB once its aliases are expanded")
    return _from_node(root)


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
    own = _table(pairs)
    return own | {name: x for name, x in inherited.items() if name not in own}


def _table_nodes(node: yaml.Node) -> Iterable[tuple[yaml.ScalarNode, yaml.Node]]:
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode) or key.tag not in _YAML_TAGS:
            raise ValueError(f"line {key.start_mark.line + 1}: a key must be plain text")
        yield key, value


def _without_nulls(value: Any) -> Any:
    """TOML has no null, and a key left out would read back as its default."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items()}
    if isinstance(value, list):
        return [_without_nulls(x) for x in value]
    return "none" if value is None else value


class _Format(NamedTuple):
    parse: Callable[[str], Any]
    dump: Callable[[dict[str, Any]], str]


_YAML = _Format(_parse_yaml, lambda table: yaml.safe_dump(table, sort_keys=False))
_FORMATS = {
    ".yaml": _YAML,
    ".yml": _YAML,
    ".json": _Format(_parse_json, lambda table: json.dumps(table, indent=2) + "\n"),
    ".toml": _Format(_parse_toml, lambda table: tomli_w.dumps(_without_nulls(table))),
}


def _format(path: Path) -> _Format:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"unknown file type {path.suffix!r}; {suggest(path.suffix, _FORMATS)}")
    return _FORMATS[path.suffix.lower()]
