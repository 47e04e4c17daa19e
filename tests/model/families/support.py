"""A tiny random model of each family, made and saved by transformers, with every norm and gate off its default."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers

from data.text.tokenizer import load_tokenizer

VOCABULARY = 264
SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
SIZES |= {"num_hidden_layers": 2, "vocab_size": VOCABULARY, "max_position_embeddings": 256}
SIZES |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": 256}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
WINDOW, ORIGINAL = {"sliding_window": 12}, {"original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "factor": 16.0, **ORIGINAL}
QWEN = {"num_hidden_layers": 5, "layer_types": ["linear_attention", GLOBAL] * 2 + ["linear_attention"], "head_dim": 16}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 12}
# With the usual one, the norm of a first token's output of nearly 0 magnifies rounding, in transformers as here.
QWEN["rms_norm_eps"] = 1e-3
GEMMA = {"head_dim": 16, **WINDOW}
GEMMA_3 = GEMMA | {"num_hidden_layers": 7, "sliding_window_pattern": 3, "query_pre_attn_scalar": 12}
GEMMA_3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
GEMMA_4 = GEMMA | {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 3.0}
GEMMA_4_SMALL = GEMMA_4 | {"num_hidden_layers": 5, "layer_types": [LOCAL, LOCAL, GLOBAL, LOCAL, GLOBAL]}
GEMMA_4_SMALL |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 8}
GEMMA_4_SMALL |= {"vocab_size_per_layer_input": VOCABULARY}
GEMMA_4_LARGE = GEMMA_4 | {"num_hidden_layers": 3, "layer_types": [LOCAL, LOCAL, GLOBAL], "attention_k_eq_v": True}
GEMMA_4_LARGE |= {"num_global_key_value_heads": 1}
MINISTRAL_3 = {"head_dim": 16, "rope_parameters": YARN | {"rope_theta": 1e6, "llama_4_scaling_beta": 0.1}}
MINISTRAL_3["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": 1.0}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 3.0}
GRANITE_4 = GRANITE | {"num_local_experts": 0, "shared_intermediate_size": 40, "layer_types": ["attention"] * 2}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.1, 3.0, 9.0]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN_3_MOE = EXPERTS | {"num_experts": 8, "head_dim": 16}
QWEN_3_5_MOE = QWEN | EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 24, "num_hidden_layers": 3}
QWEN_3_5_MOE["layer_types"] = QWEN["layer_types"][:3]
GEMMA_4_MOE = GEMMA_4_LARGE | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3}
GEMMA_4_MOE |= {"moe_intermediate_size": 16, "hidden_size_per_layer_input": 0}
GPT_OSS = WINDOW | {"num_hidden_layers": 3, "head_dim": 16, "num_local_experts": 8, "num_experts_per_tok": 2}
GPT_OSS |= {"intermediate_size": 64, "swiglu_limit": 1.5, "rope_parameters": YARN | {"truncate": False}}
GLM_MOE = EXPERTS | {"num_hidden_layers": 3, "n_routed_experts": 8, "n_shared_experts": 2, "routed_scaling_factor": 2.5}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
# The model_type and settings of the decoder, and of its wrapper if it has one.
FAMILIES = {
    "qwen3.5": ("qwen3_5_text", QWEN),
    "gemma2": (
        "gemma2",
        GEMMA | {"num_hidden_layers": 3, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    ),
    "gemma3": ("gemma3_text", GEMMA_3),
    "gemma4 small": ("gemma4_text", GEMMA_4_SMALL),
    "gemma4 large": ("gemma4_text", GEMMA_4_LARGE | {"hidden_size_per_layer_input": 0}),
    "gemma4 unified": ("gemma4_unified_text", GEMMA_4_LARGE),
    "phi3": ("phi3", WINDOW),
    "phi4 mini": (
        "phi3",
        {"partial_rotary_factor": 0.75, "rope_scaling": LONGROPE, "original_max_position_embeddings": 40},
    ),
    "ministral": (
        "ministral",
        WINDOW | {"num_hidden_layers": 3, "head_dim": 8, "layer_types": [GLOBAL, LOCAL, GLOBAL]},
    ),
    "ministral3": ("ministral3", MINISTRAL_3),
    "smollm3": ("smollm3", WINDOW | {"num_hidden_layers": 5, "use_sliding_window": True}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", WINDOW | {"num_hidden_layers": 5, "rope_scaling": YARN}),
    "granite": ("granite", GRANITE),
    "granite4": ("granitemoehybrid", GRANITE_4 | {"position_embedding_type": "rope", "mamba_n_heads": 2}),
    "glm": ("glm", {"head_dim": 16}),
    "glm4": ("glm4", {"head_dim": 16}),
    "qwen2 with a window": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "mixtral": ("mixtral", WINDOW | {"num_local_experts": 8}),
    "qwen3 moe": ("qwen3_moe", QWEN_3_MOE | {"num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "qwen3.5 moe": ("qwen3_5_moe_text", QWEN_3_5_MOE),
    "gemma4 moe": ("gemma4_text", GEMMA_4_MOE),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    "glm4 moe": ("glm4_moe", GLM_MOE | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True}),
    "qwen3.5 with vision": ("qwen3_5_text", QWEN, "qwen3_5", {"vision_config": QWEN_TOWER}),
    "qwen3.5 moe with vision": ("qwen3_5_moe_text", QWEN_3_5_MOE, "qwen3_5_moe", {"vision_config": QWEN_TOWER}),
    "gemma3 with vision": (
        "gemma3_text",
        GEMMA_3,
        "gemma3",
        {"vision_config": TOWER | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4},
    ),
    "gemma4 with vision": (
        "gemma4_text",
        GEMMA_4_SMALL | {"pad_token_id": 0},
        "gemma4",
        {"vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "use_clipped_linears": True}},
    ),
    "mistral3": ("ministral3", MINISTRAL_3, "mistral3", {"vision_config": TOWER | {"image_size": 28, "head_dim": 8}}),
}
# Past the window, the rope's first length and a chunk of the delta rule. Of longrope's, only the second example is.
IDS = np.random.default_rng(1).integers(11, 256, size=(1, 139))
SEGMENTS = np.repeat([[1, 2, 0]], [36, 100, 3], axis=1)
EXAMPLES = (IDS[:, :36], IDS[:, 36:136])


def in_ci(*cases, mark=pytest.mark.ci):
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=mark) for case in cases]


def slow(*cases):
    return in_ci(*cases, mark=pytest.mark.slow)


def _auto_class(is_wrapped):
    return transformers.AutoModelForImageTextToText if is_wrapped else transformers.AutoModelForCausalLM


def save(family, folder, dtype=torch.float32, **how):
    model_type, settings, *wrapper = copy.deepcopy(FAMILIES[family])
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    if wrapper:
        config = transformers.AutoConfig.for_model(wrapper[0], text_config=config, **wrapper[1])
    torch.manual_seed(0)
    model = _auto_class(wrapper).from_config(config, attn_implementation="eager").eval()
    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):  # so that a state outlasts a chunk
            weight.uniform_(-5, 0)
        elif "gemma4" in family and "k_norm" in name:  # it takes the place of the scores' scale
            weight.uniform_(0.2, 0.4)
        elif weight.ndim:
            weight.copy_(weight * (weight.ndim == 1) + 0.2 * torch.randn(weight.shape))
    model.to(dtype).save_pretrained(folder, **how)
    load_tokenizer("bytes").save(folder)
    if wrapper:
        (folder / "preprocessor_config.json").write_text('{"image_mean": [0.25, 0.5, 0.75]}')
    return model


def in_transformers(folder):
    is_wrapped = "text_config" in json.loads((folder / "config.json").read_text())
    model, report = _auto_class(is_wrapped).from_pretrained(
        folder, dtype="float32", attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()
