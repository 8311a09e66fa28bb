"""Configs as they are published, old and new, must mean what they mean to transformers."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tilewright.errors import ModelError
from tilewright.models.config import Config
from tilewright.models.families import family_for
from tilewright.models.mixtures import Mixture

FULL, SLIDING = "full_attention", "sliding_attention"
SIZES = {
    "vocab_size": 99,
    "hidden_size": 256,
    "intermediate_size": 32,
    "num_hidden_layers": 7,
    "num_attention_heads": 32,
}
GPT2 = {"vocab_size": 99, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 50}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 9}
LINEAR = {"rope_type": "linear", "factor": 8.0}
# All that the published Gemma 3 4B says of its text model.
GEMMA_4B = {
    "model_type": "gemma3_text",
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 34,
    "rope_scaling": LINEAR,
    "sliding_window": 1024,
}

SPELLINGS = [
    ("mistral", {}),
    ("mistral", {"sliding_window": None, "head_dim": None, "rope_theta": 1e6}),
    ("mistral", {"sliding_window": 9, "head_dim": 8, "layer_types": [FULL] + [SLIDING] * 6}),
    ("qwen2", {"sliding_window": 9, "max_window_layers": 2}),
    ("qwen2", {"sliding_window": 9, "use_sliding_window": False, "num_key_value_heads": None}),
    ("qwen2", QWEN_WINDOW),
    ("qwen2", QWEN_WINDOW | {"max_window_layers": 0}),
    ("qwen2", QWEN_WINDOW | {"max_window_layers": 2, "sliding_window": None}),
    ("qwen2", {"use_sliding_window": True, "max_window_layers": 5}),
    ("qwen3", {}),
    ("qwen3", QWEN_WINDOW | {"max_window_layers": 2, "layer_types": [SLIDING] + [FULL] * 6}),
    ("mixtral", {}),
    ("mixtral", {"sliding_window": 9, "num_experts": 3, "rope_parameters": {"rope_theta": 50.0}}),
    ("qwen3_moe", {}),
    ("qwen3_moe", QWEN_WINDOW | {"max_window_layers": 5, "num_local_experts": 9}),
    ("qwen3_moe", {"num_experts": 9, "decoder_sparse_step": 3, "mlp_only_layers": [0, 2]}),
    ("gemma3_text", {}),
    ("gemma3_text", {"sliding_window_pattern": 3, "rope_theta": 5e5, "rope_local_base_freq": 100}),
    ("gemma3_text", {"sliding_window_pattern": 3, "layer_types": [FULL] + [SLIDING] * 6}),
    ("gemma3_text", {"rope_parameters": {FULL: LINEAR, SLIDING: {"rope_theta": 100.0}}}),
    ("gemma3_text", {"rope_parameters": {FULL: {}, SLIDING: None}, "rope_scaling": LINEAR}),
    ("gemma3", {"text_config": GEMMA_4B}),
]


def family(model_type, settings):
    sizes = GPT2 if model_type == "gpt2" else SIZES
    return family_for(Config({"model_type": model_type} | sizes | settings))


@pytest.mark.parametrize(("model_type", "settings"), SPELLINGS)
def test_a_config_means_what_it_means_to_transformers(tmp_path, model_type, settings):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | SIZES | settings))
    config = AutoConfig.from_pretrained(tmp_path).get_text_config()
    with torch.device("meta"):
        expected = AutoModelForCausalLM.from_config(config).model
    rotary = type(expected.rotary_emb)(config)
    ours = family(model_type, settings)
    w = ours.parameters()

    assert (ours.context, ours.eps) == (config.max_position_embeddings, config.rms_norm_eps)
    assert ours.first_token == 2 or "gemma" not in model_type
    assert w.embedding.shape == expected.embed_tokens.weight.shape
    assert bool(w.output.tied_to) == config.tie_word_embeddings
    for number, (block, layer) in enumerate(zip(w.blocks, expected.layers, strict=True)):
        attention = layer.self_attn
        assert ours.head_size == attention.head_dim
        assert ours.kv_heads * ours.head_size == attention.k_proj.out_features
        assert (ours.scale or ours.head_size**-0.5) == attention.scaling
        assert ours.windows[number] == getattr(attention, "sliding_window", config.sliding_window)
        name = f"{attention.layer_type}_inv_freq" if "gemma" in model_type else "inv_freq"
        np.testing.assert_allclose(ours.ropes[number].frequencies, getattr(rotary, name), 1e-6)
        assert isinstance(block.mlp, Mixture) == hasattr(layer.mlp, "experts")
        if isinstance(block.mlp, Mixture):
            router = layer.mlp.gate
            assert block.mlp.down.operand_shape == layer.mlp.experts.down_proj.mT.shape
            assert block.mlp.active == router.top_k
            assert block.mlp.normalises == getattr(router, "norm_topk_prob", True)


def test_gpt2_takes_the_usual_names_of_sizes_too():
    settings = {"hidden_size": 48, "num_attention_heads": 3, "max_position_embeddings": 20}
    ours, config = family("gpt2", settings), AutoConfig.for_model("gpt2", **GPT2, **settings)
    assert (ours.width, ours.heads, ours.context) == (
        config.n_embd,
        config.n_head,
        config.n_positions,
    )


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("gpt2", {"architectures": ["GPT2ForSequenceClassification"]}, "GPT2ForSequenceClass"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention=true"),
        ("gpt2", {"activation_function": "mish"}, 'activation_function="mish"'),
        ("gpt2", {"n_head": 5}, "multiple of n_head"),
        ("gpt2", {"n_layer": 10**9}, "n_layer"),
        ("llama", {"layer_types": [SLIDING] * 7}, "layer_types"),
        ("mistral", {"is_causal": False}, "is_causal=false"),
        ("mistral", {"per_layer_config": {"1": {"sliding_window": 2}}}, "per_layer_config"),
        ("mistral", {"sliding_window": 0}, "sliding_window=0"),
        ("qwen2", {"layer_types": [SLIDING] * 7}, "no sliding_window"),
        ("qwen2", {"layer_types": [FULL] * 6}, "6 layer_types for 7 layers"),
        ("qwen3", {"layer_types": ["linear_attention"] * 7}, '"linear_attention" in layer_types'),
        ("qwen3", {"layer_types": FULL}, "layer_types=.*not a list"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"rope_parameters": LINEAR}, "rope_parameters"),
        ("gemma3_text", {"rope_parameters": {FULL: {"rope_type": "dynamic"}}}, "dynamic"),
        ("gemma3", {"text_config": {"model_type": "gemma2"}}, "gemma2"),
        ("gemma3", {"text_config": []}, "text_config=.*not an object"),
        ("gemma3", {"architectures": ["ShieldGemma2ForImageClassification"]}, "ShieldGemma2"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok=9.*limit of 8"),
        ("mixtral", {"num_local_experts": 10**9}, "num_local_experts=.*limit of 1024"),
        ("mixtral", {"sliding_window": 9, "layer_types": [FULL] * 7}, "layer_types"),
        ("qwen3_moe", {"mlp_only_layers": ["1"]}, "mlp_only_layers"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step=0"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(model_type, settings, cause):
    with pytest.raises(ModelError, match=cause):
        family(model_type, settings).parameters()
