"""The first step in a new process, with the kernel cache empty and filled, and a large model."""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks.timing import at_most, show

RULES = ("adamw", "adafactor", "shampoo", "soap", "muon")


def first_step(name: str) -> float:
    """Seconds from asking for talweg's optimiser to the end of a clipped step."""
    import torch

    import talweg as tw
    from benchmarks.shapes import SETS
    from benchmarks.torch_setup import parameters

    shapes = SETS["1M in 52"]
    params = parameters(shapes)
    torch.optim.SGD(params)  # any optimiser pays for the imports that torch makes here
    start = time.perf_counter()
    recipe = tw.Recipe(tw.Rule.from_dict({"name": name}), clip=tw.Clip())
    optimizer = tw.torch.Optimizer(zip(shapes, params, strict=True), recipe)
    optimizer.step()
    optimizer.stats()
    return time.perf_counter() - start


def large_models() -> dict[str, object]:
    """Models of the shapes of Llama 3 70B and Mixtral 8x22B, on the meta device."""
    import torch
    import transformers

    llama = transformers.LlamaConfig(
        vocab_size=128_256,
        hidden_size=8192,
        intermediate_size=28_672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    mixtral = transformers.MixtralConfig(
        vocab_size=32_768,
        hidden_size=6144,
        intermediate_size=16_384,
        num_hidden_layers=56,
        num_attention_heads=48,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        return {
            "Llama 70B": transformers.LlamaForCausalLM(llama),
            "Mixtral 8x22B": transformers.MixtralForCausalLM(mixtral),
        }


def build_and_explain(model: object, name: str) -> tuple[float, float]:
    """Seconds of processor time to build the optimiser, and to make the text of `explain()`."""
    import talweg as tw

    start = time.process_time()
    optimizer = tw.torch.Optimizer(model, tw.Rule.from_dict({"name": name}))
    built = time.process_time()
    str(optimizer.explain())
    return built - start, time.process_time() - built


def on_meta() -> None:
    rows = [
        [title, name, *(at_most(seconds, 5) for seconds in build_and_explain(model, name))]
        for title, model in large_models().items()
        for name in RULES
    ]
    show("On the meta device, in seconds", ["model", "rule", "build", "explain"], rows)


def in_new_process(name: str, cache: str) -> float:
    command = [sys.executable, "-m", "benchmarks.startup", name]
    folders = {"TALWEG_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
    return float(subprocess.check_output(command, env=os.environ | folders))


def main() -> None:
    rows = []
    for name in RULES:
        with tempfile.TemporaryDirectory() as cache:
            rows.append([name, *(at_most(in_new_process(name, cache), most) for most in (3, 1))])
    show("The first step, with clipping, in seconds", ["rule", "cold", "cached"], rows)
    on_meta()


if __name__ == "__main__":
    print(first_step(sys.argv[1])) if sys.argv[1:] else main()
