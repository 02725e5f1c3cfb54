"""The examples for other people's trainers, run in those trainers."""

import copy
import math
import shutil

import pytest
import torch
from trainer_helpers import TOKENS, example, logged, tiny_gpt2

import talweg as tw


def assert_same_weights(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "rule",
    [
        tw.Muon(lr=1e-2),
        tw.SOAP(lr=1e-2, refresh_every=3),
        tw.Adafactor(lr=0.1, min_dim_to_factor=8),
    ],
    ids=lambda rule: rule.name,
)
def test_hugging_face_trains_logs_saves_and_resumes(rule, tmp_path):
    fine_tune = example("hf_trainer", "fine_tune")
    whole = fine_tune(tiny_gpt2(), TOKENS, rule, tmp_path, steps=10)
    losses = logged(whole, "loss")
    assert len(losses) == 10 and losses[-1] < losses[0] - 0.05
    assert whole.model.lm_head.weight is whole.model.transformer.wte.weight

    shutil.rmtree(tmp_path / "checkpoint-10")
    spoiled = tiny_gpt2()
    torch.nn.init.zeros_(spoiled.lm_head.weight)
    resumed = fine_tune(spoiled, TOKENS, rule, tmp_path, steps=10)
    assert logged(resumed, "loss") == losses
    assert_same_weights(resumed.model, whole.model)


def test_gpt2_has_transposed_weights_and_one_state_for_its_tied_embedding():
    model = tiny_gpt2()
    rows = {row.name: row for row in tw.torch.Optimizer(model, tw.Muon()).explain()}
    assert list(rows) == [name for name, _ in model.named_parameters()]
    muon = {name: row.layout for name, row in rows.items() if row.rule == "Muon"}
    assert muon == {name: "io" for name in rows if ".c_" in name and name.endswith("weight")}
    assert rows["transformer.wte.weight"].state_bytes == 2 * 4 * 24 * 16


def test_adafactor_under_trainer_logs_a_number_and_is_scheduled_once(tmp_path):
    rule, model = tw.Adafactor(lr=0.1, min_dim_to_factor=8), tiny_gpt2(dropout=0.0)
    twin, tokens = copy.deepcopy(model), TOKENS[:1].repeat(4, 1)
    trainer = example("hf_trainer", "fine_tune")(model, tokens, rule, tmp_path, steps=10)
    rates = [0.0] + [0.05 * (1 + math.cos(math.pi * step / 9)) for step in range(9)]
    assert logged(trainer, "learning_rate") == pytest.approx(rates)

    schedule = tw.schedules.Cosine(steps=10, warmup=1)
    optimizer = tw.torch.Optimizer(twin, tw.Recipe(rule, schedule, tw.Clip(norm=1.0)))
    for _ in range(10):
        optimizer.zero_grad()
        twin(tokens, labels=tokens).loss.backward()
        optimizer.step()
    torch.testing.assert_close(model(tokens).logits, twin(tokens).logits, rtol=1e-4, atol=1e-5)


def test_lora_moves_each_layer_at_its_own_rate(tmp_path):
    """Adam's first step moves a weight by its rate, whatever the size of the gradient."""
    base = tiny_gpt2(n_layer=3)
    before = copy.deepcopy(base.transformer.h[0].attn.c_attn.weight)
    trainer = example("lora_layer_decay", "fine_tune")(base, TOKENS, tmp_path, steps=1)
    for block, rate in zip(base.transformer.h, [1.024e-3, 1.28e-3, 1.6e-3], strict=True):
        started_at_zero = block.attn.c_attn.lora_B["default"].weight
        assert started_at_zero.abs().max().item() == pytest.approx(rate, rel=1e-2)
    assert torch.equal(base.transformer.h[0].attn.c_attn.base_layer.weight, before)
    assert all("lora_" in row.name for row in trainer.talweg_optimizer.explain())


def test_lora_learns(tmp_path):
    fine_tune = example("lora_layer_decay", "fine_tune")
    losses = logged(fine_tune(tiny_gpt2(dropout=0.0), TOKENS[:4], tmp_path, steps=10), "loss")
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0]


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_nanogpt_loop_keeps_its_groups_under_muon():
    train, text = example("nanogpt_muon", "train"), b"the quick brown fox jumps over a dog. " * 20
    sizes = {"steps": 30, "width": 16, "depth": 2, "context": 8}
    theirs, _ = train(text, muon=False, **sizes)
    ours, optimizer = train(text, muon=True, **sizes)
    assert ours[0] == theirs[0]
    assert ours[-1] < ours[0] - 0.5 and theirs[-1] < theirs[0] - 0.5
    for row in optimizer.explain():
        matrix = len(row.shape) == 2
        assert row.rule == ("Muon" if matrix and row.name.startswith("blocks.") else "AdamW")
        assert row.weight_decay == (0.1 if matrix else 0.0)
        assert row.lr == optimizer.param_groups[0]["lr"]


def accuracy(model):
    from sklearn.datasets import load_digits

    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    return (model(images.float() / 16).argmax(1) == labels).float().mean()


def test_accelerate_accumulates_and_resumes(tmp_path):
    train = example("accelerate_loop", "train")
    whole, optimizer = train(tmp_path / "whole")
    assert accuracy(whole) > 0.8
    assert optimizer.optimizer.stats()["step"] == 4 * 8  # of 15 batches an epoch
    train(tmp_path / "parts", epochs=2)
    assert_same_weights(train(tmp_path / "parts")[0], whole)


def test_lightning_prunes_and_resumes_in_the_middle_of_the_ramp(tmp_path):
    train = example("lightning_module", "train")
    whole, _ = train(tmp_path / "whole")
    assert accuracy(whole) > 0.8
    assert (whole.hidden.weight == 0).sum() == 0.75 * 64 * 32
    assert 0 < train(tmp_path / "parts", epochs=2)[1].stats()["sparsity"] < 0.75
    assert_same_weights(train(tmp_path / "parts")[0], whole)


@pytest.mark.filterwarnings("error:overrides")
def test_a_compiled_model_trains_as_the_plain_one_and_compiles_once():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    train = example("torch_compile", "train")
    losses = train(lambda model: torch.compile(model, backend=backend))
    assert losses == train(lambda model: model)
    assert losses[-1] < losses[0] / 2 and len(graphs) == 1
