"""Configs as transformers reads them: those of the published models, and small ones with awkward ratios."""

QWEN, LLAMA = "Qwen/Qwen3.8-27B@1.0", "meta-llama/Llama-3.1-8B@1.0"
GEMMA, MOE = "google/gemma-3-1b-pt@1.0", "Qwen/Qwen3-30B-A3B@1.0"


def _shape(*values):
    keys = "vocab_size max_position_embeddings num_hidden_layers hidden_size intermediate_size"
    return dict(zip(f"{keys} num_attention_heads num_key_value_heads head_dim".split(), values, strict=True))


def _deltanet(*values):
    keys = "num_key_heads key_head_dim num_value_heads value_head_dim conv_kernel_dim"
    return {f"linear_{key}": value for key, value in zip(keys.split(), values, strict=True)}


def _llama3(factor, low, high, original):
    limits = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": original}
    return {"rope_type": "llama3", "factor": factor, **limits}


PUBLISHED = {
    QWEN: {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "image_token_id": 248056,
        "vision_config": {"depth": 27},
        "text_config": {
            "model_type": "qwen3_5_text",
            **_shape(248320, 262144, 64, 5120, 17408, 24, 4, 256),
            **_deltanet(16, 128, 48, 128, 4),
            "full_attention_interval": 4,
            "rms_norm_eps": 1e-6,
            "dtype": "bfloat16",
            "mamba_ssm_dtype": "float32",
            "attn_output_gate": True,
            "output_gate_type": "swish",
            "mtp_num_hidden_layers": 1,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 10000000,
                "partial_rotary_factor": 0.25,
                "mrope_section": [11, 11, 10],
                "mrope_interleaved": True,
            },
        },
    },
    LLAMA: {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        **_shape(128256, 131072, 32, 4096, 14336, 32, 8, None),
        "rms_norm_eps": 1e-5,
        "torch_dtype": "bfloat16",
        "rope_theta": 500000.0,
        "rope_scaling": _llama3(8.0, 1.0, 4.0, 8192),
    },
    GEMMA: {
        "model_type": "gemma3_text",
        **_shape(262144, 32768, 26, 1152, 6912, 4, 1, 256),
        "query_pre_attn_scalar": 256,
        "sliding_window": 512,
        "sliding_window_pattern": 6,
        "final_logit_softcapping": None,
        "rope_theta": 1000000,
        "rope_local_base_freq": 10000,
        "rope_scaling": None,
    },
    MOE: {
        "model_type": "qwen3_moe",
        **_shape(151936, 40960, 48, 2048, 6144, 32, 4, 128),
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "rope_theta": 1000000.0,
    },
}

# eps is large enough to show. Llama's wavelengths fall on both sides of its blend, and inside it.
SMALL = {
    QWEN: {
        "model_type": "qwen3_5_text",
        **_shape(37, 500, 3, 18, 28, 6, 2, 20),
        **_deltanet(2, 5, 6, 7, 4),
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "rms_norm_eps": 0.01,
        "rope_parameters": {"rope_theta": 100, "partial_rotary_factor": 0.5, "mrope_section": [2, 2, 1]},
    },
    LLAMA: {
        "model_type": "llama",
        **_shape(37, 500, 2, 18, 28, 6, 2, 10),
        "rms_norm_eps": 0.01,
        "rope_parameters": {"rope_theta": 100, **_llama3(8, 1.5, 4, 100)},
    },
    GEMMA: {
        "model_type": "gemma3_text",
        **_shape(37, 500, 3, 18, 28, 6, 2, 10),
        "rms_norm_eps": 0.01,
        "query_pre_attn_scalar": 7,
        "sliding_window": 5,
        "sliding_window_pattern": 2,
        "rope_theta": 300,
        "rope_local_base_freq": 20,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    MOE: {
        "model_type": "qwen3_moe",
        **_shape(37, 500, 2, 18, 28, 6, 2, 10),
        "rms_norm_eps": 0.01,
        "moe_intermediate_size": 5,
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
        "rope_theta": 100,
    },
}
