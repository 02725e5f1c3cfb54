"""`talweg inspect`, on the user's own code and on local configs of transformers."""

import json
import re
import sys
import textwrap
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

import talweg as tw
from talweg import cli
from talweg.engine.report import format_bytes

MY_TASK = Path(__file__).parents[1] / "examples/my_task.py"
CODE = """\
import torch
from torch import nn

def make(width=1024, **place):
    embed, head = nn.Embedding(2048, width, **place), nn.Linear(width, 2048, bias=False, **place)
    head.weight = embed.weight
    layers = nn.ModuleList(nn.Linear(width, width, bias=False, **place) for _ in range(4))
    layers[0].requires_grad_(False)
    return nn.ModuleDict({"embed": embed, "layers": layers, "head": head})

def faulty():
    return nn.Linear(4)

def huge(): return make(2**20)
def eager(): return make(8, device="cpu")
def frozen(): return make().requires_grad_(False)
def lazy(): return nn.LazyLinear(4)
def unreal(): return nn.Linear(4, 4, dtype=torch.complex64)
def nothing(): pass
built = nn.Linear(2, 2)
"""
TINY = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    """Runs the command offline, in a folder that holds net.py. Gives status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    Path("net.py").write_text(CODE)
    return lambda command: (cli.run(["inspect", *command.split()]), *capsys.readouterr())


def save_config(folder, **changes):
    Path(folder).mkdir(parents=True)
    Path(folder, "config.json").write_text(json.dumps(TINY | changes))


def memory(out):
    return dict(re.findall(r"^(\w+) +(\S+ \S*B)$", out.partition("\nmemory\n")[2], re.MULTILINE))


def test_it_counts_tied_weights_once_and_frozen_ones_without_gradients(inspect):
    status, out, err = inspect("adamw net.py:make")
    assert (status, err) == (0, "")
    assert "6,291,456 weights in float32, of which 1,048,576 are frozen" in out
    assert "layers.{1..3}.weight ×3" in out
    sizes = {"weights": 24, "gradients": 20, "state": 40, "workspace": 0, "total": 84}
    assert memory(out) == {key: format_bytes(size * 2**20) for key, size in sizes.items()}


def test_the_options_take_effect(inspect):
    Path("run.yaml").write_text("rule: {name: muon, lr: 0.02}\nkahan: true")
    options = "--dtype bfloat16 --unfold --role layers.2.*=head --layout layers.3.*=io"
    status, out, _ = inspect(f"run.yaml net.py:make {options}")
    assert status == 0 and "×" not in out
    assert re.search(r"layers.2.weight .* head ", out) and re.search(
        r"layers.3.weight .* io\b", out
    )
    # 3M weights under AdamW and 2M under Muon, each with a carry.
    assert memory(out).items() >= {"weights": "12.0 MiB", "state": "52.0 MiB"}.items()


def test_a_recipe_that_prunes_counts_its_masks(inspect):
    Path("run.yaml").write_text("rule: adamw\nprune: {sparsity: 0.5}")
    status, out, _ = inspect("run.yaml net.py:make")
    assert (status, memory(out)["state"]) == (0, "43.0 MiB")


def test_a_model_larger_than_any_machine_is_not_allocated(inspect):
    status, out, err = inspect("Shampoo net.py:huge")
    assert (status, err, memory(out)["weights"]) == (0, "", "16.0 TiB")


def test_weights_that_the_code_allocated_stay_tied_and_get_no_state(inspect):
    status, out, err = inspect("adamw net.py:eager")
    assert status == 0 and "allocated embed.weight" in err
    assert "16,640 weights" in out and "none: it is on the meta device" in out


def test_a_workload_of_the_race_serves(inspect):
    status, out, _ = inspect(f"muon {MY_TASK}:make")
    assert status == 0 and f"{17 * 64 + 65 * 64 + 65:,} weights" in out


@pytest.mark.parametrize(("dtype", "weights", "state"), [("float16", 4, 8), ("float64", 16, 16)])
def test_a_jax_tree_of_shapes_serves(inspect, dtype, weights, state):
    source = """
        import jax
        def make():
            kernel = jax.ShapeDtypeStruct((1024, 1024), "float32")
            return {f"block_{i}": {"mix": {"kernel": kernel}} for i in range(2)}
    """
    Path("shapes.py").write_text(textwrap.dedent(source))
    status, out, _ = inspect(f"muon shapes.py:make --dtype {dtype}")
    assert status == 0 and "block_{0,1}/mix/kernel ×2" in out
    sizes = {"weights": weights, "gradients": weights, "state": state, "total": 2 * weights + state}
    assert memory(out) == {key: f"{size}.0 MiB" for key, size in sizes.items()}


@pytest.mark.parametrize("model", ["tiny", "tiny/config.json", "someone/tiny"])
def test_a_config_gives_the_memory_that_a_real_step_takes(inspect, model):
    save_config("tiny")
    cached, commit = Path("cache/models--someone--tiny"), "a" * 40
    save_config(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    status, out, _ = inspect(f"muon {model}")

    config = transformers.AutoConfig.from_pretrained("tiny")
    real = transformers.AutoModelForCausalLM.from_config(config)
    optimizer, tokens = tw.torch.Optimizer(real, tw.Muon(), fused=False), torch.arange(8)[None]
    real(tokens, labels=tokens).loss.backward()
    optimizer.step()
    held = {
        "weights": list(real.parameters()),
        "gradients": [x.grad for x in real.parameters()],
        "state": [x for table in optimizer.state.values() for x in table.values() if x.ndim],
    }
    assert status == 0 and f"{real.num_parameters():,} weights in bfloat16" in out
    for key, tensors in held.items():
        assert memory(out)[key] == format_bytes(sum(x.nbytes for x in tensors))


def test_a_class_is_built_from_its_default_config(inspect):
    status, out, _ = inspect("adamw MixtralForCausalLM --dtype bfloat16")
    assert status == 0 and "46,702,792,704 weights" in out  # Mixtral 8x7B
    assert "model.layers.{0..31}.self_attn.q_proj.weight ×32" in out


def test_it_says_what_it_assumed_of_a_config(inspect):
    save_config("bare", architectures=None, quantization_config={"quant_method": "gptq", "bits": 4})
    _, out, err = inspect("adamw bare")
    assert out.startswith("LlamaForCausalLM") and "--architecture" in err and "quantised" in err
    assert "score.weight" in inspect("adamw bare --architecture LlamaForSequenceClassification")[1]


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_code_that_a_config_names_is_not_run(inspect, key):
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    save_config("known", auto_map=own, **{key: "someone/kernel"})
    save_config("custom", auto_map=own, model_type="own")
    for folder in ("known", "custom"):
        Path(folder, "own.py").write_text("open('ran', 'w').close()")
    assert inspect("adamw known")[0] == 0
    assert "needs code from its own repository" in inspect("adamw custom")[2]
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("moun net.py:make", "did you mean 'muon'"),
        ("absent.yaml net.py:make", "absent.yaml: No such file"),
        ("muon net.py", "as in net.py:make"),
        ("muon absent.py:make", "absent.py: no such file"),
        ("muon net.py:mkae", "did you mean 'make'"),
        ("muon net.py:faulty", "'out_features' (net.py, line 12)"),
        ("muon broken.py:make", "(broken.py, line 1)"),
        ("muon script.py:make", "SystemExit: no data (script.py, line 1)"),
        ("muon net.py:built", "must be a function that makes the model, got Linear"),
        ("muon net.py:nothing", "got NoneType"),
        ("muon net.py:frozen", "no parameter to train"),
        ("muon net.py:lazy", "has no shape yet"),
        ("muon net.py:unreal", "complex64"),
        ("muon layer.py:make", "a Keras model cannot be built without its weights"),
        ("muon net.py:make --dtype int8", "bfloat16"),
        ("muon net.py:make --role layers.*=haed", "did you mean 'head'"),
        ("muon net.py:make --role head", "--role takes a pattern"),
        ("muon net.py:make --layout layers.*=oik", "needs 2 letters"),
        ("muon net.py:make --architecture LlamaModel", "is for a transformers config"),
        ("muon LlamaForCasualLM", "did you mean 'LlamaForCausalLM'"),
        ("muon AutoModel", "is not the class of a model"),
        ("muon tiny --architecture GPT2Model", "takes a GPT2Config, and tiny has a LlamaConfig"),
        ("muon .", "has no config.json"),
        ("muon ./absent", "no such file or folder"),
        ("muon tiny/confg.json", "no such file or folder"),
        ("muon notes.json", "cannot read the config of notes.json"),
        ("muon someone/absent", "is no file or folder, and the hub gave no config"),
    ],
)
def test_bad_input_gets_one_line(inspect, command, message):
    save_config("tiny")
    Path("notes.json").write_text("{")
    Path("broken.py").write_text("def make(:")
    Path("script.py").write_text("raise SystemExit('no data')")
    Path("layer.py").write_text("import keras\ndef make(): return keras.Sequential()")
    status, out, err = inspect(command)
    assert status in (1, 2) and out == ""
    assert err.startswith("talweg: ") and message in err and err.count("\n") == 1
