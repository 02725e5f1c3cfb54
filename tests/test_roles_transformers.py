"""Roles and layouts of transformers' architectures and of peft's adapters, on the meta device."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

import peft
import pytest
import transformers
from torch import nn
from transformers_models import build

from talweg.engine.depth import depths
from talweg.torch._parameters import survey

TABLE = Path(__file__).parent / "reference" / "transformers_roles.txt"
LINES = [x.split() for x in TABLE.read_text(encoding="utf-8").splitlines() if x[0] != "#"]


def outcome(parameter):
    if parameter.role != "hidden":
        return parameter.role
    marks = "?" * (parameter.doubt == "layout") + "/parts" * bool(parameter.layout.parts)
    return parameter.layout.axes + marks


def expected(model, name, shape, exceptions):
    for result, _, endings in (x.partition("=") for x in exceptions):
        if any(fnmatchcase(f".{name}", f"*.{x}") for x in endings.split(",")):
            return result
    if len(shape) != 2 and sum(size > 1 for size in shape) < 2:
        return "vector"
    module = model.get_submodule(name.rpartition(".")[0])
    if isinstance(module, nn.Embedding):
        return "embedding"
    assert isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d), f"{name} is unlisted"
    return "oi" + "k" * (len(shape) - 2)


@pytest.mark.parametrize("line", LINES, ids=lambda line: line[0])
def test_an_architecture_is_read_as_the_table_says(line):
    name, layers = re.fullmatch(r"(\w+)(?:\((\d)\))?", line[0]).groups()
    if not hasattr(transformers, name):
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    model = build(name, int(layers or 2))
    table = {k: expected(model, k, x.shape, line[1:]) for k, x in model.named_parameters()}
    _, parameters = survey(model)
    assert {x.name: outcome(x) for x in parameters} == table
    assert all(x.reason for x in parameters)

    # Without the types, the shapes must show which way round the experts are.
    _, by_name = survey(model.named_parameters())
    experts = {x.name: outcome(x) for x in by_name if ".experts." in x.name}
    assert experts == {key: table[key] for key in experts}


def adapted(name, **settings):
    return peft.get_peft_model(build(name), peft.LoraConfig(r=4, **settings))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("given", ["model", "trainable"])
@pytest.mark.parametrize(
    ("name", "settings", "roles"),
    [
        (
            "LlamaForCausalLM",
            {"target_modules": ["embed_tokens", "gate_proj", "down_proj", "lm_head"]},
            {"embed_tokens": "embedding", "lm_head": "head", "lora_": "hidden"},
        ),
        (
            "LlamaForCausalLM",
            {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
            {"embed_tokens": "embedding", "lm_head": "head", "lora_": "hidden"},
        ),
        (
            "RobertaForSequenceClassification",
            {"target_modules": ["query"], "task_type": "SEQ_CLS", "use_dora": True},
            {"bias|magnitude": "vector", "out_proj": "head", "dense|lora_": "hidden"},
        ),
        ("GPT2LMHeadModel", {"target_modules": ["c_proj"]}, {"lora_": "hidden"}),
        (
            "AfmoeForCausalLM",
            {"target_modules": ["router.gate", "q_proj"]},
            {"router": "head", "lora_": "hidden"},
        ),
    ],
)
def test_an_adapter_has_the_role_of_its_layer(name, settings, roles, given):
    model = adapted(name, **settings)
    trainable = [(key, x) for key, x in model.named_parameters() if x.requires_grad]
    found = {x.name: x.role for x in survey(model if given == "model" else trainable)[1]}
    for key, _ in trainable:
        assert found[key] == next(role for x, role in roles.items() if re.search(x, key)), key


@pytest.mark.parametrize(
    "name",
    ["GptOssForCausalLM", "RobertaForSequenceClassification", "GPT2ForSequenceClassification"],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_adapters_leave_the_weights_below_them_as_they_were(name):
    model = build(name)
    before = {id(tensor): outcome(x) for tensor, x in zip(*survey(model), strict=True)}
    config = peft.LoraConfig(r=4, target_modules=r".*\.(q_proj|dense|out_proj|c_fc)|score")
    wrapped = peft.get_peft_model(model, config)
    after = {id(tensor): outcome(x) for tensor, x in zip(*survey(wrapped), strict=True)}
    assert len(after) > len(before)
    assert before.items() <= after.items()


DEPTHS = {
    "BertForSequenceClassification": {"embeddings": 3, "layer.0": 2, "layer.1": 1, "": 0},
    "MixtralForCausalLM": {"embed_tokens": 3, "layers.0": 2, "layers.1": 1, "": 0},
    "OPTForCausalLM": {"decoder.embed_": 3, "layers.0": 2, "layers.1": 1, "": 0},
    "ViTForImageClassification": {"embeddings": 3, "layers.0": 2, "layers.1": 1, "": 0},
    "WhisperForConditionalGeneration": {
        "encoder.conv|embed_": 5,
        "encoder.layers.0": 4,
        "model.encoder": 3,
        "decoder.layers.0": 2,
        "decoder.layers.1": 1,
        "": 0,
    },
}


@pytest.mark.parametrize("name", DEPTHS)
def test_layer_decay_counts_the_blocks(name):
    _, parameters = survey(build(name))
    for parameter, depth in zip(parameters, depths(parameters), strict=True):
        first = next(x for key, x in DEPTHS[name].items() if re.search(key, parameter.name))
        assert depth == first, parameter.name
