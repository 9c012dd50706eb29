"""From a Hugging Face config.json to a spec file. Defaults and spellings are those of transformers."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from formalera.specs import models
from formalera.specs.catalogue.running import UnknownSpec
from formalera.specs.catalogue.settings import ModelConfig, quoted
from formalera.specs.notation.errors import SpecError
from formalera.specs.notation.model import Model

_Arguments = dict[str, Any]  # Numbers, flags, and collections of numbers: none of the config's text.
_MOST_LAYERS = 4096
# What does not change the text decoder at inference. The head's weight is an input, tied to the embedding or not.
_HARMLESS = re.compile(
    r"\w+_token_(id|index)|mtp_\w+|(unsloth|transformers)_\w+|vision_config|mm_tokens_per_image|language_model_only"
    r"|_name_or_path|use_cache|cache_implementation|tie_word_embeddings|initializer_range|attention_dropout"
    r"|pretraining_tp|router_aux_loss_coef|output_(router_logits|hidden_states|attentions)|return_dict"
    r"|id2label|label2id|chunk_size_feed_forward"
)


def _common(
    config: ModelConfig,
    *,
    vocabulary: int,
    context: int,
    depth: int,
    hidden: int,
    heads: int,
    kv_heads: int | None,
    head_dim: int | None,
) -> _Arguments:
    """The arguments are the defaults. None is one that follows from the other settings."""
    config.choice("attention_bias", False)
    config.choice("mlp_bias", False)
    hidden, heads = config.count("hidden_size", hidden), config.count("num_attention_heads", heads)
    kv_heads = config.count("num_key_value_heads", kv_heads) if kv_heads or config.has("num_key_value_heads") else heads
    head_dim = config.count("head_dim", head_dim) if head_dim or config.has("head_dim") else hidden // heads
    if heads % kv_heads:
        config.refuse("num_key_value_heads", f"it must divide the {heads} query heads")
    if head_dim % 2 or not head_dim:
        config.refuse("head_dim", f"rope turns pairs, and a head has {head_dim} columns")
    return {
        "vocabulary": config.count("vocab_size", vocabulary),
        "context": config.count("max_position_embeddings", context),
        "depth": config.count("num_hidden_layers", depth, most=_MOST_LAYERS),
        "hidden": hidden,
        "eps": config.amount("rms_norm_eps", 1e-6),
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
    }


def _full_layers(config: ModelConfig, depth: int, others: str, period_key: str, period: int) -> list[int]:
    """The layers that attend to the whole context. A list of types overrides the period."""
    period, types = config.count(period_key, period), config.get("layer_types")
    if types is None:
        return list(range(period - 1, depth, period))
    if not isinstance(types, list) or len(types) != depth or any(t not in ("full_attention", others) for t in types):
        config.refuse("layer_types", f'it must have "full_attention" or "{others}" for each of {depth} layers')
    return [layer for layer, kind in enumerate(types) if kind == "full_attention"]


def _rope(config: ModelConfig) -> ModelConfig:
    """`rope_parameters`, or its old spelling."""
    if config.has("rope_scaling") and config.has("rope_parameters"):
        config.refuse("rope_scaling", "`rope_parameters` is given too")
    return config.part("rope_scaling" if config.has("rope_scaling") else "rope_parameters")


def _rope_type(rope: ModelConfig, *scalings: str) -> str:
    if rope.has("rope_type") and rope.has("type"):
        rope.choice("type", rope.get("rope_type"))
    return str(rope.choice("type" if rope.has("type") else "rope_type", "default", *scalings))


def _moved(config: ModelConfig, old: str, rope: ModelConfig, key: str, default: float) -> float:
    """A setting that is now among the rope's, and used to be outside them."""
    value = rope.amount(key, config.amount(old) if config.has(old) else default)
    if config.has(old) and config.amount(old) != value:
        config.refuse(old, f"the rope's own `{key}` is {value}")
    return value


def _theta(config: ModelConfig, rope: ModelConfig, old: str = "rope_theta", default: float = 10_000) -> float:
    """Of a rope that turns the whole head."""
    for place in (config, rope):
        place.choice("partial_rotary_factor", None, 1, 1.0)
    return _moved(config, old, rope, "rope_theta", default)


def _llama(config: ModelConfig) -> _Arguments:
    config.choice("hidden_act", "silu")
    common = _common(
        config, vocabulary=32000, context=2048, depth=32, hidden=4096, heads=32, kv_heads=None, head_dim=None
    )
    rope = _rope(config)
    arguments = {**common, "intermediate": config.count("intermediate_size", 11008), "theta": _theta(config, rope)}
    if _rope_type(rope, "llama3") == "default":
        return arguments
    factor, low, high = map(rope.amount, ("factor", "low_freq_factor", "high_freq_factor"))
    if high <= low:
        rope.refuse("high_freq_factor", "it must be above `low_freq_factor`")
    original = rope.count("original_max_position_embeddings", common["context"])
    return {**arguments, "scaling": (original, factor, low, high)}


def _gemma3(config: ModelConfig) -> _Arguments:
    config.choice("hidden_activation", "gelu_pytorch_tanh")
    config.choice("use_bidirectional_attention", False, None)
    for cap in ("attn_logit_softcapping", "final_logit_softcapping"):
        config.choice(cap, None)
    common = _common(
        config, vocabulary=262208, context=131072, depth=26, hidden=2304, heads=8, kv_heads=4, head_dim=256
    )
    rope, is_old = _rope(config), config.has("rope_scaling")  # The old spelling is of the global layers alone.
    wide, local = (rope, ModelConfig({})) if is_old else (rope.part("full_attention"), rope.part("sliding_attention"))
    _rope_type(local)
    if wide.has("type") and not wide.has("rope_type") and wide.get("type") != "default":
        wide.refuse("type", "transformers ignores this spelling for Gemma; write `rope_type`")
    if config.has("layer_types"):
        config.get("_sliding_window_pattern")  # Saved beside the list that was made from it.
    return {
        **common,
        "intermediate": config.count("intermediate_size", 9216),
        "global_layers": _full_layers(config, common["depth"], "sliding_attention", "sliding_window_pattern", 6),
        "scalar": config.amount("query_pre_attn_scalar", 256),
        "window": config.count("sliding_window", 4096),
        "theta": _theta(config, wide, default=1_000_000),
        "local_theta": _theta(config, local, "rope_local_base_freq"),
        **({"slowdown": wide.amount("factor")} if _rope_type(wide, "linear") == "linear" else {}),
    }


def _qwen3_moe(config: ModelConfig) -> _Arguments:
    config.choice("hidden_act", "silu")
    config.choice("use_sliding_window", False)
    config.choice("decoder_sparse_step", 1)
    config.choice("mlp_only_layers", [], None)
    for key in ("sliding_window", "max_window_layers", "intermediate_size"):  # The choices above leave them unused.
        config.get(key)
    common = _common(
        config, vocabulary=151936, context=32768, depth=24, hidden=2048, heads=32, kv_heads=4, head_dim=None
    )
    rope = _rope(config)
    _rope_type(rope)
    experts = config.count("num_local_experts" if config.has("num_local_experts") else "num_experts", 128)
    config.choice("num_experts", experts)
    return {
        **common,
        "intermediate": config.count("moe_intermediate_size", 768),
        "theta": _theta(config, rope),
        "experts": experts,
        "chosen": config.count("num_experts_per_tok", 8, most=experts),
        "renormalised": config.choice("norm_topk_prob", False, True),
    }


def _partial_rope(config: ModelConfig, head_dim: int) -> _Arguments:
    rope = _rope(config)
    _rope_type(rope)
    rope.choice("mrope_interleaved", True)
    if config.get("partial_rotary_factor", 1) is None:
        config.refuse("partial_rotary_factor", "transformers then turns the whole head; give the number")
    dim = int(head_dim * min(_moved(config, "partial_rotary_factor", rope, "partial_rotary_factor", 0.25), 2))
    if dim % 2 or not 0 < dim <= head_dim:
        place = rope if rope.has("partial_rotary_factor") else config
        place.refuse("partial_rotary_factor", f"rope must turn an even number of a head's {head_dim} columns")
    # Axis a takes the pairs a, a + 3, ... until its section is used up, and the first axis takes the rest.
    needed, sections = [len(range(axis, dim // 2, 3)) for axis in range(3)], rope.get("mrope_section", [11, 11, 10])
    is_listed = isinstance(sections, list) and [type(n) for n in sections] == [int] * 3
    if not is_listed or sections[1] < needed[1] or sections[2] < needed[2]:
        rope.refuse("mrope_section", f"in the spec the three axes take the pairs in turn, as with {needed}")
    return {"rotary_dim": dim, "theta": _moved(config, "rope_theta", rope, "rope_theta", 10_000)}


def _qwen3_5(config: ModelConfig) -> _Arguments:
    config.choice("hidden_act", "silu")
    config.choice("attn_output_gate", True)
    config.choice("output_gate_type", "swish", "silu")
    config.choice("mamba_ssm_dtype", "float32")
    config.choice("mlp_only_layers", [], None)
    common = _common(
        config, vocabulary=248320, context=32768, depth=32, hidden=4096, heads=16, kv_heads=4, head_dim=256
    )
    key_heads, value_heads = config.count("linear_num_key_heads", 16), config.count("linear_num_value_heads", 32)
    if value_heads % key_heads:
        config.refuse("linear_num_key_heads", f"it must divide the {value_heads} value heads")
    return {
        **common,
        "intermediate": config.count("intermediate_size", 12288),
        "attention_layers": _full_layers(config, common["depth"], "linear_attention", "full_attention_interval", 4),
        **_partial_rope(config, common["head_dim"]),
        "key_heads": key_heads,
        "key_dim": config.count("linear_key_head_dim", 128),
        "value_heads": value_heads,
        "value_dim": config.count("linear_value_head_dim", 128),
        "taps": config.count("linear_conv_kernel_dim", 4, least=2),
    }


class _Architecture(NamedTuple):
    function: Callable[..., Model]
    read: Callable[[ModelConfig], _Arguments]
    stem: str  # Of its classes in transformers.


_ARCHITECTURES = {  # By `model_type`.
    "gemma3_text": _Architecture(models.gemma3, _gemma3, "Gemma3"),
    "llama": _Architecture(models.llama, _llama, "Llama"),
    "qwen3_5_text": _Architecture(models.qwen3_5, _qwen3_5, "Qwen3_5"),
    "qwen3_moe": _Architecture(models.qwen3_moe, _qwen3_moe, "Qwen3Moe"),
}
_WITH_VISION = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text"}  # Their decoder is in `text_config`.


def _read(top: ModelConfig) -> tuple[_Architecture, _Arguments]:
    if not top.has("model_type"):
        top.refuse("model_type", "it must name the architecture")
    kind = top.choice("model_type", *sorted([*_ARCHITECTURES, *_WITH_VISION]))
    text = top.part("text_config") if kind in _WITH_VISION else top
    architecture = _ARCHITECTURES[text.choice("model_type", _WITH_VISION.get(kind, kind))]
    classes = [[architecture.stem + head] for head in ("ForCausalLM", "ForConditionalGeneration")]
    for config in (top, text):
        if config.has("quantization_config"):
            config.refuse("quantization_config", "the spec's weights are bfloat16")
        config.choice("architectures", None, *classes[: 1 + (kind in _WITH_VISION)])
        config.choice("is_encoder_decoder", False)
        for key in ("dtype", "torch_dtype"):
            config.choice(key, None, "bfloat16")
    arguments = architecture.read(text)
    if unknown := [*top.unread(_HARMLESS)]:
        raise SpecError(
            f"the spec would ignore {', '.join(map(quoted, unknown))}: "
            "remove from the config what does not change the decoder"
        )
    return architecture, arguments


def _literal(value: object) -> str:
    if isinstance(value, list) and len(value) > 2:
        evenly = range(value[0], value[-1] + 1, value[1] - value[0])
        return repr(evenly if list(evenly) == value else value)
    return ascii(value)


def from_config(path: Path) -> str:
    """The text of a spec file for the model. A setting that the spec would not honour raises UnknownSpec."""
    try:
        values = json.loads(Path(path).read_bytes())  # It finds the encoding, and skips a byte order mark.
        if not isinstance(values, dict):
            raise SpecError("a config is a JSON object")
        architecture, arguments = _read(ModelConfig(values))
    except OSError as error:
        raise UnknownSpec(f"cannot read {path}: {error.strerror}") from None
    except SpecError as error:
        raise UnknownSpec(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise UnknownSpec(f"{path} is not valid JSON: {error}") from None
    given, function = values.get("_name_or_path"), architecture.function.__name__
    name = given if given and isinstance(given, str) else Path(path).absolute().parent.name
    lines = [
        '"""The text decoder of a model, made by `formalera spec from-config`."""',
        "",
        f"from formalera.specs.models import {function}",
        "",
        f"MODEL = {function}(",
        *(f"    {_literal(text)}," for text in (name, "1.0")),
        *(f"    {key}={_literal(value)}," for key, value in arguments.items()),
        ")",
    ]
    return "\n".join(lines) + "\n"
