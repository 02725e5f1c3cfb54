"""`explain()`: its numbers against real steps, and how it reads."""

import contextlib
import io
import itertools
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import talweg as tw
from talweg.engine import memory
from talweg.engine.folding import fold
from talweg.engine.report import Explanation

s = tw.schedules
SHAPES = {"embed": (6, 4), "block_0": (4, 4), "block_1": (4, 4), "head": (4, 6)}


class Reference:
    """SGD with momentum, and AdamW, in NumPy. All its settings come from the rows."""

    def __init__(self):
        self.m, self.v, self.t = {}, {}, 0

    def step(self, explanation, weights, grads):
        self.t += 1
        assert {row.name for row in explanation} == weights.keys()
        return {x.name: self._update(x, weights[x.name], grads[x.name]) for x in explanation}

    def _update(self, row, weight, grad):
        m, v = self.m.get(row.name, 0), self.v.get(row.name, 0)
        if row.rule == "SGD":
            m = self.m[row.name] = row.betas[0] * m + grad + row.weight_decay * weight
            return weight - row.lr * m
        beta1, beta2 = row.betas
        m = self.m[row.name] = beta1 * m + (1 - beta1) * grad
        v = self.v[row.name] = beta2 * v + (1 - beta2) * grad**2
        direction = m / (1 - beta1**self.t) / (np.sqrt(v / (1 - beta2**self.t)) + 1e-8)
        return weight - row.lr * (direction + row.weight_decay * weight)


RECIPE = tw.Recipe(
    tw.SGD(lr=0.4, momentum=0.5 * s.LinearDecay(10), weight_decay=0.3 * s.LinearDecay(8)),
    schedule=s.Cosine(6, warmup=2),
    overrides={
        "*embed*": tw.AdamW(lr=0.2, betas=(0.6, 0.7), weight_decay=0.25),
        "role:vector": {"weight_decay": 0, "momentum": 0.8},
        "*block_1*": {"lr_scale": 0.3},
    },
    layer_decay=0.5,
)


def check_steps(explain, weights, step, between=lambda: None):
    """`step` takes gradients by name. Each step must be the one that was explained before it."""
    reference, random, rates = Reference(), np.random.default_rng(0), set()
    for number in range(4):
        explanation, before = explain(), weights()
        grads = {name: random.normal(size=x.shape).astype("float32") for name, x in before.items()}
        expected = reference.step(explanation, before, grads)
        step(grads)
        for name, found in weights().items():
            np.testing.assert_allclose(found, expected[name], rtol=1e-5, atol=1e-6, err_msg=name)
        assert explanation.step == number
        rates |= {row.lr for row in explanation}
        between()
    assert len(rates) > 8


@pytest.mark.filterwarnings("ignore:a torch scheduler is changing")
@pytest.mark.parametrize("scheduler", [False, True])
def test_torch_applies_what_it_explains(scheduler):
    layers = {name: nn.Linear(*shape) for name, shape in SHAPES.items()}
    model = nn.ModuleDict(layers | {"embed": nn.Embedding(6, 4)})
    *body, head, bias = model.parameters()
    groups = [{"params": body}, {"params": [head, bias], "lr": 0.05, "momentum": 0.1}]
    optimizer = tw.torch.Optimizer(model, RECIPE, groups=groups, fused=False)

    def step(grads):
        for name, param in model.named_parameters():
            param.grad = torch.from_numpy(grads[name])
        optimizer.step()

    check_steps(
        optimizer.explain,
        lambda: {name: x.detach().numpy().copy() for name, x in model.named_parameters()},
        step,
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7 if scheduler else 1).step,
    )


def test_jax_applies_what_it_explains():
    import optax

    params = {
        f"{layer}/{name}": np.full(shape[-rank:], 0.5, "float32")
        for layer, shape in SHAPES.items()
        for name, rank in (("kernel", 2), ("bias", 1))
    }
    del params["embed/bias"]
    tx = tw.jax.optimizer(RECIPE)
    state = tx.init(params)

    def step(grads):
        nonlocal params, state
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)

    check_steps(
        lambda: tw.jax.explain(RECIPE, params, state),
        lambda: {name: np.array(x) for name, x in params.items()},
        step,
    )


def test_keras_applies_what_it_explains():
    import keras

    dense = [keras.layers.Dense(shape[1], name=name) for name, shape in list(SHAPES.items())[1:]]
    embed = keras.layers.Embedding(6, 4, name="embed")
    variables = keras.Sequential([keras.Input((2,)), embed, *dense]).trainable_variables
    optimizer = tw.keras.Optimizer(RECIPE, jit_compile=False)
    optimizer.build(variables)

    def lower_the_rate():
        optimizer.learning_rate = 0.7 * float(optimizer.learning_rate)

    check_steps(
        optimizer.explain,
        lambda: {x.path: x.numpy() for x in variables},
        lambda grads: optimizer.apply(
            [keras.ops.convert_to_tensor(grads[x.path]) for x in variables], variables
        ),
        lower_the_rate,
    )
    assert optimizer.explain().rows[-1].base_lr == pytest.approx(0.4 * 0.7**4)


def experts(layers=4, each=3):
    def layer():
        ups = nn.ModuleList(nn.Linear(8, 16, bias=False) for _ in range(each))
        return nn.ModuleDict({"mix": nn.Linear(8, 8), "experts": ups})

    stack = nn.ModuleList(layer() for _ in range(layers))
    return nn.ModuleDict(
        {"embed": nn.Embedding(50, 8), "layers": stack, "head": nn.Linear(8, 50, bias=False)}
    )


def explained(recipe, model=None, **options):
    return tw.torch.Optimizer(model or experts(), recipe, fused=False, **options).explain()


def cells(text):
    """By the first cell of each line, its cells by the titles that they stand under."""
    found = {}
    for panel in text.split("\n\n"):
        titles, *lines = panel.splitlines()
        spans = {x[0]: x.span() for x in re.finditer(r"\S+( \S+)*", titles)}
        for line in lines:
            first, *others = re.finditer(r"\S+( \S+)*", line)
            for title, (start, end) in spans.items():
                under = (x[0] for x in others if x.start() == start or x.end() == end)
                found.setdefault(first[0], {})[title] = next(under, "")
    return found


def test_repeated_layers_and_their_experts_fold_with_the_range_of_their_rates():
    recipe = tw.Recipe(tw.Muon(lr=0.02, weight_decay=0.1), layer_decay=0.5)
    table = cells(explained(recipe).table(width=200))
    line = table["layers.{0..3}.experts.{0..2}.weight ×12"]
    shown = [line[key] for key in ("shape", "rule", "lr", "decay", "betas", "state")]
    assert shown == ["16x8", "Muon", "0.00125..0.01", "0.1", "0.95", "6.0 KiB"]
    assert table["head.weight"]["betas"] == "0.95, 0.99"


def test_a_layer_that_is_trained_otherwise_keeps_its_own_line():
    recipe = tw.Recipe(tw.AdamW(), overrides={"layers.1.experts.2.*": {"weight_decay": 0.5}})
    table = cells(explained(recipe).table())
    assert {name: x["decay"] for name, x in table.items() if "experts" in name} == {
        "layers.{0,2,3}.experts.{0..2}.weight ×9": "0.01",
        "layers.1.experts.{0,1}.weight ×2": "0.01",
        "layers.1.experts.2.weight": "0.5",
    }


def expanded(name):
    """As a shell would."""
    choices = []
    for position, piece in enumerate(re.split("[{}]", name)):
        runs = [run.split("..") for run in piece.split(",")] if position % 2 else []
        choices.append([str(i) for x in runs for i in range(int(x[0]), int(x[-1]) + 1)] or [piece])
    return sorted(map("".join, itertools.product(*choices)))


@settings(deadline=None, database=None)
@given(st.sets(st.tuples(st.integers(7, 13), st.integers(0, 3), st.sampled_from(["w", "w1", "b"]))))
def test_a_folded_name_stands_for_exactly_its_members(places):
    names = [f"block{layer:02}/expert_{expert}/{leaf}" for layer, expert, leaf in sorted(places)]
    folds = fold(names, [None] * len(names))
    assert sorted(i for x in folds for i in x.members) == list(range(len(names)))
    for name, members in folds:
        assert expanded(name) == sorted(names[i] for i in members)


def test_a_long_list_of_layers_is_cut_short():
    folds = fold([f"h.{i}.w" for i in range(40)], [i % 2 for i in range(40)])
    assert [x.name for x in folds] == ["h.{0,2,...,38}.w", "h.{1,3,...,39}.w"]


def test_the_totals_are_by_rule():
    table = cells(explained(tw.Muon()).table())
    totals = {
        x: [table[x][key] for key in ("tensors", "weights", "state")]
        for x in ("Muon", "AdamW", "total")
    }
    assert totals == {
        "Muon": ["16", "1,792", "7.0 KiB"],  # 4·(8·8 + 3·16·8) weights of 4 bytes
        "AdamW": ["6", "832", "6.5 KiB"],  # 2·50·8 + 4·8 weights of 8 bytes
        "total": ["22", "2,624", "13.5 KiB"],
    }
    assert table["Muon"]["path"] == "eager: fused=False"


def test_paths_that_differ_under_one_rule_are_shown_by_parameter():
    first, second, *_ = rows = explained(tw.AdamW()).rows
    table = cells(Explanation((replace(first, path="elsewhere"), *rows[1:])).table())
    assert table[first.name]["path"] == "elsewhere"
    assert table["layers.{0..3}.mix.weight ×4"]["path"] == second.path


def test_every_parameter_keeps_its_row_and_can_be_found():
    model = experts()
    explanation, names = explained(tw.Muon(), model), [x for x, _ in model.named_parameters()]
    assert [row.name for row in explanation] == names
    assert list(cells(explanation.table(fold=False)))[: len(names)] == names
    assert all(x in explanation for x in (*names, "layers.{0..3}", "total", "1 of 16x8"))
    assert "layers.4" not in explanation


@pytest.mark.parametrize(
    "recipe",
    [
        tw.Recipe(tw.AdamW(lr=3e-4), s.Cosine(100, warmup=10), layer_decay=0.5),
        tw.Recipe(tw.AdamW(lr=3e-4 * s.Cosine(100, warmup=10)), layer_decay=0.5),
    ],
)
def test_at_the_start_of_a_warm_up_the_rate_before_the_schedule_is_shown(recipe):
    text = explained(recipe).table()
    line = cells(text)["layers.{0..3}.mix.weight ×4"]
    assert (line["lr"], line["base lr"]) == ("0", "1.87e-05..0.00015")
    assert "the schedule, which is now at 0." in text
    assert "base lr" not in explained(tw.AdamW())


@pytest.mark.parametrize(
    ("rule", "betas"),
    [
        (tw.AdamW(betas=(0.9, 0.99999)), "0.9, 0.99999"),
        (tw.Adafactor(beta1=0.5, decay=0.75), "0.5, 0.75"),
        (tw.PowerSign(beta=0.8), "0.8"),
    ],
)
def test_betas_are_shown_under_any_name_and_are_not_rounded_to_1(rule, betas):
    assert cells(explained(rule).table())["embed.weight"]["betas"] == betas


def test_the_base_rate_is_also_before_a_torch_scheduler():
    recipe = tw.Recipe(tw.AdamW(lr=0.1), overrides={"embed*": tw.SGD(lr=0.5)})
    optimizer = tw.torch.Optimizer(experts(), recipe, fused=False)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    assert [(row.lr, row.base_lr) for row in optimizer.explain()][:2] == [(0, 0.5), (0, 0.1)]


def test_the_reason_for_a_role_is_shown():
    explanation = explained(tw.Muon(), roles={"*mix*": "head"})
    line = cells(explanation.table())["layers.{0..3}.mix.weight ×4"]
    assert (line["role"], line["why"]) == ("head", "roles has '*mix*'")


@pytest.mark.parametrize("width", [80, 100, 120])
def test_it_fits_the_terminal_and_loses_no_cell(width, monkeypatch):
    recipe = tw.Recipe(tw.SOAP(block_size=8), s.Warmup(5), prune=tw.Prune(0.5), layer_decay=0.9)
    explanation = explained(recipe)
    monkeypatch.setenv("COLUMNS", str(width))
    assert max(map(len, str(explanation).splitlines())) <= width
    assert cells(str(explanation)) == cells(explanation.table(width=1000))
    with pytest.raises(ValueError, match="width"):
        explanation.table(width=0)


def test_it_can_be_printed_to_a_log_in_ascii():
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as log:
        print(explained(tw.AdamW()), flush=True)
    assert b"layers.{0..3}.mix.bias x4" in log.buffer.getvalue()


def test_a_notebook_gets_the_same_cells_escaped():
    name = "<b>a&b</b>"
    model = nn.ModuleDict({name: experts()})
    explanation = explained(tw.Muon(), model, roles={"<b>*mix*": "head"})
    page, text = (
        ElementTree.fromstring(f"<x>{explanation._repr_html_()}</x>"),
        cells(str(explanation)),
    )
    assert page.find(".//b") is None and len(page.findall("table")) == 2
    for table in page.findall("table"):
        titles, *lines = ([cell.text or "" for cell in line] for line in table.iter("tr"))
        assert len(lines) > 3
        for first, *others in lines:
            assert dict(zip(titles[1:], others, strict=True)).items() <= text[first].items()


def test_a_run_without_parameters_prints():
    assert cells(str(Explanation(())))["total"]["tensors"] == "0"


def test_the_meta_device_needs_no_memory_and_explains_the_real_model(monkeypatch):
    recipe = tw.Recipe(tw.SOAP(block_size=8), layer_decay=0.9)
    real = explained(recipe)
    monkeypatch.setattr(memory, "host_memory", lambda: 1000)
    with pytest.raises(memory.TooLarge):
        explained(recipe)
    with torch.device("meta"):
        model = experts()
    on_meta = tw.torch.Optimizer(model, recipe).explain()
    assert on_meta.rows == tuple(replace(x, path="none: it is on the meta device") for x in real)


def test_the_largest_models_are_built_and_explained_in_under_5_s(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])  # the benchmarks are not installed
    from benchmarks import startup

    for model in startup.large_models().values():
        assert sum(x.numel() for x in model.parameters()) > 70e9
        for name in ("adamw", "shampoo"):
            assert max(startup.build_and_explain(model, name)) < 5
