"""The sets of parameters that the benchmarks step: shapes by name, in torch's layout."""

Shapes = dict[str, tuple[int, ...]]


def transformer(width: int, layers: int, vocabulary: int, context: int) -> Shapes:
    """A GPT with a tied head."""
    shapes: Shapes = {"embedding.weight": (vocabulary, width)}
    shapes["position_embedding.weight"] = (context, width)
    for layer in range(layers):
        for name, shape in _linear(width).items():
            shapes[f"blocks.{layer}.{name}.weight"] = shape
            shapes[f"blocks.{layer}.{name}.bias"] = shape[:1]
        for name in ("norm1.weight", "norm1.bias", "norm2.weight", "norm2.bias"):
            shapes[f"blocks.{layer}.{name}"] = (width,)
    return shapes | {"norm.weight": (width,), "norm.bias": (width,)}


def llama(width: int, layers: int, vocabulary: int) -> Shapes:
    """A Llama with a tied head, in the proportions of Llama 3.2 1B: four queries share a key."""
    square, narrow, wide = (width, width), (width // 4, width), (4 * width, width)
    block = {"query": square, "key": narrow, "value": narrow, "mix": square}
    block |= {"gate": wide, "up": wide, "down": wide[::-1], "norm1": (width,), "norm2": (width,)}
    blocks = {f"blocks.{i}.{name}.weight": x for i in range(layers) for name, x in block.items()}
    return {"embedding.weight": (vocabulary, width), **blocks, "norm.weight": (width,)}


def matrices(width: int, layers: int = 4) -> Shapes:
    """The hidden weights of a transformer."""
    each = _linear(width).items()
    return {f"blocks.{i}.{name}.weight": shape for i in range(layers) for name, shape in each}


def squares(count: int, side: int = 32) -> Shapes:
    return {f"w{i}": (side, side) for i in range(count)}


def _linear(width: int) -> Shapes:
    return {
        "qkv": (3 * width, width),
        "mix": (width, width),
        "up": (4 * width, width),
        "down": (width, 4 * width),
    }


LARGE = transformer(384, 6, 50_257, 256)
SETS = {
    "30M in 76": LARGE,
    "1M in 52": transformer(128, 4, 1024, 256),
    "1000 of 32×32": squares(1000),
}
