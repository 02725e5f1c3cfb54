"""The examples for other people's trainers, run in those trainers."""

import copy
import math
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import talweg as tw


def example(name, function):
    return runpy.run_path(Path(__file__).parents[1] / f"examples/{name}.py")[function]


def assert_same_weights(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 24, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


TOKENS = (torch.arange(24)[:, None] + torch.arange(8)) % 24


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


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
    rule, model = tw.Adafactor(lr=0.1, min_dim_to_factor=8), tiny_gpt2()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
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
