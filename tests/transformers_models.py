"""Builds transformers' architectures on the meta device, with few layers and few experts."""

import contextlib
import re
import warnings

import torch
import transformers

_LAYERS = re.compile(
    r"(num_hidden_|n_|num_|encoder_|decoder_|num_decoder_|num_encoder_)layers?|depth"
)
_EXPERTS = ("num_experts", "n_routed_experts", "num_local_experts")

# The default configurations of these cannot be built.
SETTINGS = {
    "DbrxForCausalLM": {"attn_config": {"rope_theta": 1e4}, "ffn_config": {"ffn_hidden_size": 96}},
    "Dots1ForCausalLM": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "Gemma4ForCausalLM": {
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 96,
    },
    "HunYuanMoEV1ForCausalLM": {"head_dim": 128, "num_experts": 8},
    "Lfm2MoeForCausalLM": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
}


def build(name, layers=2):
    kind = getattr(transformers, name)
    with warnings.catch_warnings(action="ignore"), torch.device("meta"):
        config = kind.config_class(**SETTINGS.get(name, {}))
        _shrink(config, layers)
        return kind(config)


def _shrink(config, layers):
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PretrainedConfig):
            _shrink(value, layers)
        elif type(value) is int and (_LAYERS.fullmatch(key) or key in _EXPERTS):
            with contextlib.suppress(AttributeError, NotImplementedError):  # some are derived
                setattr(config, key, min(value, 24 if key in _EXPERTS else layers))
