"""Recipe files as people type them, and as `save` writes them."""

import codecs
import copy
import dataclasses
import pickle
import types
import typing
from collections.abc import Mapping
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st

import talweg as tw
from talweg import schedules as s
from talweg._config import Config, hints
from talweg._config.checks import allowed
from talweg.rules import Rate

FIXTURES = Path(__file__).parent / "fixtures/format1"
SUFFIXES = ["yaml", "json", "toml"]
FORMAT_1 = tw.Recipe(
    tw.Adafactor(3e-3, s.AdafactorAdam(0.99), clip_threshold=None, parameter_scale=False),
    s.Cosine(10_000, warmup=500),
    tw.Clip(1.5),
    tw.Prune(s.SparsityRamp(final=0.8, begin=1000, end=8000), exclude="*head*"),
    {"*embed*": tw.AdamW(1e-3, (0.9, 0.95)), "*bias": tw.SGD(momentum=0.9, nesterov=True)},
)


@pytest.fixture
def load(tmp_path):
    def load(suffix, text):
        path = tmp_path / f"run.{suffix}"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return tw.load(path)

    return load


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "saved",
    [
        str.encode,
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").encode(),
    ],
    ids=["plain", "bom-crlf", "cr", "utf-16", "pasted"],
)
def test_format_1_however_an_editor_saves_it(load, suffix, saved):
    assert load(suffix, saved((FIXTURES / f"recipe.{suffix}").read_text())) == FORMAT_1


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("yaml", "rule: {name: adamw, lr: 1e-3}\nschedule: {name: linear_decay, steps: 1e4}"),
        ("YML", "Rule: {Name: AdamW, LR: .001}\nSchedule: {name: LinearDecay, steps: 10_000}"),
        ("yaml", "---\nrule: ADAMW\nschedule: {name: linear-decay, steps: 010000}\nclip:\n"),
        (
            "yaml",
            "rule: {name: adamw, lr: '1E−3'}\nschedule: {<<: {name: linear_decay}, steps: 1e4}",
        ),
        ("json", '{"rule": "adamw", "schedule": {"name": "linear_decay", "steps": 1e4}}'),
        ("toml", 'rule.name = "AdamW"\n[schedule]\nname = "linear_decay"\nsteps = 1e4'),
        ("toml", 'preset = "torch.adamw"\nschedule = {name = "linear_decay", steps = 10_000}'),
        (
            "yaml",
            "preset: {name: torch.optim.AdamW, betas: [.9, .999], amsgrad: no, fused: true}\n"
            "schedule: {name: linear_decay, steps: 10000.0}",
        ),
    ],
)
def test_spellings_of_one_recipe(load, suffix, text):
    recipe = load(suffix, text)
    assert recipe == tw.Recipe(tw.AdamW(1e-3), s.LinearDecay(10_000))
    assert type(recipe.schedule.steps) is int


def test_patterns_keep_their_letter_case_and_order(load):
    recipe = load("yaml", "rule: sgd\noverrides: {'Dense/*': adam, no: sgd, 0.weight: adamw}")
    assert list(recipe.overrides) == ["Dense/*", "no", "0.weight"]
    assert recipe != dataclasses.replace(recipe, overrides=dict(reversed(recipe.overrides.items())))


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("yaml", "rule: sopa", "rule: unknown rule 'sopa'; did you mean 'soap'"),
        ("yaml", "rule:\n\tname: sgd", "line 2.*spaces, not tabs"),
        ("yaml", "rule:\n  name:", "needs the key 'name'"),
        ("yaml", "rule: {name: adam, beta: 1}", "no argument 'beta'; did you mean 'betas'"),
        ("yaml", "rule: sgd\nshedule: cosine", "no argument 'shedule'; did you mean 'schedule'"),
        ("yaml", "rule: {nmae: sgd}", r"needs the key 'name' \(not 'nmae'\)"),
        ("yaml", "clip: {norm: 1}", "needs the argument 'rule'"),
        ("yaml", "rule: sgd\noverrides: {a: {name: sgd, lr: -1}}", r"overrides\['a'\]: SGD: lr"),
        ("yaml", "rule: {name: sgd, lr: fast}", "lr must be a number or a Schedule, got 'fast'"),
        ("yaml", "rule: {name: sgd, lr: .inf}", "lr must be"),
        ("yaml", "rule: {name: sgd, nesterov: 2}", "nesterov must be true or false"),
        ("yaml", "rule: sgd\nschedule: {name: warmup, steps: 2.5}", "steps must be a whole number"),
        ("yaml", "rule: sgd\nschedule: {name: warmup, steps: 1:30}", "steps must be a whole"),
        ("yaml", "rule: sgd\nschedule: {name: warmup, steps: 10.000}", "write 10000 or 10"),
        ("yaml", "rule:\n  name: sgd\n  lr: 0,001", "lr: '0,001' has a comma; write 0.001"),
        ("yaml", "rule: {name: sgd, lr: 0,001}", "lr: '0,001' has a comma; write 0.001"),
        ("yaml", "rule: {name: adam, betas: [0,9, 0,99]}", "betas .* with a point"),
        ("json", '{"rule": {"name": "sgd", "lr": 0,001}}', "lr: '0,001' has a comma"),
        ("toml", '[rule]\nname = "sgd"\nlr = 0,001', "line 3.*lr: '0,001' has a comma"),
        ("yaml", "rule: {name: sgd, lr: 1, lr: 2}", "the key 'lr' is repeated"),
        ("yaml", "rule: {name: sgd, lr: 1, LR: 2}", "the key 'LR' is repeated"),
        ("json", '{"rule": "sgd", "rule": "adam"}', "the key 'rule' is repeated"),
        ("toml", 'rule = "sgd"\nrule = "adam"', 'line 2, `rule = "adam"`: a key is repeated'),
        ("yaml", "rule: sgd\noverrides:\n  *bias: sgd", r"starts with \* needs quotes"),
        ("yaml", "- rule: sgd", "expected a table"),
        ("yaml", "# nothing\n", "the file is empty"),
        ("json", "", "the file is empty"),
        ("yaml", b"rule: sgd\n# d\xe9j\xe0", "line 2 is not Unicode text"),
        ("yam", "rule: sgd", "unknown file type '.yam'; did you mean '.yaml'"),
        ("yaml", "version: 2\nrule: sgd\nnovelty: 1", "format version 2.*upgrade talweg"),
        ("yaml", "preset: torch.sgd\nrule: sgd", "rule: the preset torch.sgd sets this already"),
        ("yaml", "preset: {name: torch.adam, maximize: yes}", "cannot honour maximize"),
        ("yaml", "rule: !!python/name:builtins.print", "plain data, and cannot have the tag"),
    ],
)
def test_a_fault_names_the_file_and_the_cause(load, suffix, text, message):
    with pytest.raises(ValueError, match=rf"run\.{suffix}: .*{message}"):
        load(suffix, text)


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(28))
EXCESSES = {
    "large": ("yaml", "rule: sgd\n#" + "x" * 10**6, "larger than 1 MB"),
    "aliases": ("yaml", ALIASES, "larger than 1 MB once its aliases are expanded"),
    "cycle": ("yaml", "rule: &a [*a]", "nested more than 32 deep"),
    "yaml": ("yaml", "[" * 33 + "]" * 33, "nested more than 32 deep"),
    "very deep yaml": ("yaml", "[" * 10**5, "nested more than 32 deep"),
    "json": ("json", "[" * 33 + "]" * 33, "nested more than 32 deep"),
    "very deep json": ("json", "[" * 10**5, "nested more than 32 deep"),
    "toml": ("toml", "a = " + "[" * 10**5, "nested more than 32 deep"),
    "dotted toml": ("toml", "a." * 10**5 + "a = 1", "nested more than 32 deep"),
}


@pytest.mark.parametrize(("suffix", "text", "message"), EXCESSES.values(), ids=EXCESSES)
def test_limits(load, suffix, text, message):
    with pytest.raises(ValueError, match=message):
        load(suffix, text)


def test_save_replaces_a_file_whole_and_leaves_nothing_else(tmp_path):
    (target := tmp_path / "run.yaml").write_text("old")
    target.chmod(0o640)
    (link := tmp_path / "link.yaml").symlink_to(target)
    FORMAT_1.save(link)
    assert tw.load(target) == FORMAT_1
    assert target.read_text().startswith("version: 1\n")
    assert target.stat().st_mode & 0o777 == 0o640
    with pytest.raises(FileNotFoundError, match=r"missing/run\.yaml"):
        FORMAT_1.save(tmp_path / "missing/run.yaml")
    with pytest.raises(ValueError, match="unknown file type"):
        FORMAT_1.save(tmp_path / "run.txt")
    assert sorted(tmp_path.iterdir()) == [link, target]


# Round trips of recipes that are drawn from the annotations, so that new arguments join in.


def draw_value(random, hint, depth):
    options, bounds = allowed(hint)
    plain = [option for option in options if option is not s.Schedule]
    option = random.choice(plain if plain and depth > 2 else options)
    origin, args = typing.get_origin(option), typing.get_args(option)
    if origin is typing.Literal:
        return random.choice(args)
    if origin is tuple:
        items = args[:1] * random.randint(1, 2) if args[-1] is ... else args
        return tuple(draw_value(random, item, depth) for item in items)
    if option == Mapping[str, object]:  # an override's table
        return {"lr": draw_value(random, Rate, depth), "split": random.choice([2, (3, 1)])}
    if origin:
        return {draw_value(random, str, depth): draw_value(random, args[1], depth) for _ in "ab"}
    if issubclass(option, Config):
        return draw_config(random, option, depth + 1)
    choices = {
        float: [x for x in (0.0, 1e-30, 1e-5, 1 / 3, 0.9, 1.0, 1e16) if x in bounds],
        int: [x for x in (0, 1, 8, 10**6) if x in bounds],
        bool: [False, True],
        str: ["*embed*", "no", "1e3", "null", "a: b #c", "<<", "Größe/\"x\".'y'"],
        types.NoneType: [None],
    }
    return random.choice(choices[option])


def draw_config(random, family, depth=0):
    members = family._members.values() if family._family else [family]
    ours = [cls for cls in members if cls.__module__.startswith("talweg.")]
    for _ in range(30):
        cls = random.choice(ours) if depth < 4 or family is not s.Schedule else s.Warmup
        arguments = {key: draw_value(random, x, depth) for key, x in hints(cls).items()}
        if "wide_slots" in arguments:  # any other name would be refused
            arguments["wide_slots"] = random.choice([(), ("carry",)])
        try:
            return cls(**arguments)
        except ValueError:  # the arguments do not go together
            continue
    return reject()


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
@given(st.randoms(use_true_random=True))
def test_round_trips(tmp_path, random):
    recipe = draw_config(random, tw.Recipe)
    assert tw.Recipe.from_dict(recipe.to_dict()) == recipe
    assert pickle.loads(pickle.dumps(recipe)) == copy.deepcopy(recipe) == recipe
    for suffix in SUFFIXES:
        recipe.save(path := tmp_path / f"run.{suffix}")
        assert tw.load(path) == recipe
        assert hash(tw.load(path)) == hash(recipe)
