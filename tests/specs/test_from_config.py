"""`spec from-config`: what it honours, and what it refuses by name."""

import ast
import copy
import json
import re
from pathlib import Path

import pytest
from beside_transformers import specified
from model_configs import GEMMA, LLAMA, MOE, PUBLISHED, QWEN, SMALL
from transformers import AutoConfig

from formalera import specs
from formalera.specs.catalogue.library import model_named


def made_from(contents):
    data = contents if isinstance(contents, bytes) else json.dumps(contents).encode()
    Path("config.json").write_bytes(data)
    return specs.from_config(Path("config.json"))


def meaning(model):
    return [(n.path, n.flow, list(n.layers), n.optional, n.definition.describe()) for n in model.nodes]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_is_what_its_config_gives(name):
    assert meaning(specified(PUBLISHED[name])) == meaning(model_named(name))


BARE = [{"model_type": kind} for kind in ("llama", "gemma3", "gemma3_text", "qwen3_5", "qwen3_5_text", "qwen3_moe")]


@pytest.mark.parametrize("config", [*PUBLISHED.values(), *SMALL.values(), *BARE], ids=lambda c: c["model_type"])
def test_defaults_and_old_spellings_mean_what_transformers_saves_for_them(config):
    saved = AutoConfig.for_model(**copy.deepcopy(config)).to_json_string()
    assert "rope_parameters" in saved and "rope_scaling" not in saved
    assert made_from(saved.encode()) == made_from(config)


def test_the_file_is_one_call():
    assert made_from({**PUBLISHED[GEMMA], "_name_or_path": "me/mine"}).splitlines()[2:8] == [
        "from formalera.specs.models import gemma3",
        "",
        "MODEL = gemma3(",
        "    'me/mine',",
        "    '1.0',",
        "    vocabulary=262144,",
    ]
    assert "    global_layers=range(5, 24, 6),\n" in made_from(PUBLISHED[GEMMA])


def test_layers_may_be_of_any_type_in_any_order():
    kinds = ["full_attention" if layer in (0, 1, 4) else "linear_attention" for layer in range(6)]
    model = specified({**SMALL[QWEN], "num_hidden_layers": 6, "layer_types": kinds})
    layers = {node.path: node.layers for node in model.nodes}
    assert (layers["layers[*].attn.prefill"], layers["layers[*].deltanet.conv"]) == ((0, 1, 4), (2, 3, 5))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_skipped(encoding):
    assert made_from(json.dumps(SMALL[MOE]).encode(encoding)) == made_from(SMALL[MOE])


@pytest.mark.parametrize("name", ['"""\nraise SystemExit\n"""', "', print(1), '", "a\\", "\ud800\u2028\0é"])
def test_the_configs_text_stays_data(name):
    config = {**SMALL[LLAMA], "_name_or_path": name}
    text = made_from(config)
    assert text.isascii() and [type(s) for s in ast.parse(text).body] == [ast.Expr, ast.ImportFrom, ast.Assign]
    assert specified(config).name == name


def changed(name, path, value):
    config = place = copy.deepcopy(PUBLISHED[name])
    *outer, key = path.split(".")
    for step in outer:
        place[step] = place.get(step) or {}
        place = place[step]
    place[key] = value
    return config


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        (LLAMA, "model_type", "mistral"),
        (LLAMA, "model_type", None),
        (LLAMA, "model_type", ["llama"]),
        (LLAMA, "architectures", ["LlamaForSequenceClassification"]),
        (LLAMA, "attention_bias", True),
        (LLAMA, "mlp_bias", True),
        (LLAMA, "hidden_act", "gelu"),
        (LLAMA, "torch_dtype", "float16"),
        (LLAMA, "dtype", "float32"),
        (LLAMA, "quantization_config", {"quant_method": "fp8"}),
        (LLAMA, "auto_map", {"AutoModel": "mine.Model"}),
        (LLAMA, "sliding_window", 4096),
        (LLAMA, "partial_rotary_factor", 0.5),
        (LLAMA, "rope_scaling.rope_type", "yarn"),
        (LLAMA, "rope_scaling.type", "linear"),
        (LLAMA, "rope_scaling.attention_factor", 2),
        (LLAMA, "rope_scaling.high_freq_factor", 1),
        (LLAMA, "rope_scaling.factor", None),
        (LLAMA, "rope_scaling", "llama3"),
        (LLAMA, "hidden_size", "4096"),
        (LLAMA, "hidden_size", True),
        (LLAMA, "vocab_size", 0),
        (LLAMA, "num_hidden_layers", 10**9),
        (LLAMA, "num_key_value_heads", 5),
        (LLAMA, "head_dim", 127),
        (LLAMA, "rms_norm_eps", float("nan")),
        (LLAMA, "rms_norm_eps", 9.999999974752427e-07),
        (LLAMA, "rope_theta", "__import__('os')"),
        (GEMMA, "attn_logit_softcapping", 50.0),
        (GEMMA, "final_logit_softcapping", 30.0),
        (GEMMA, "use_bidirectional_attention", True),
        (GEMMA, "hidden_activation", "gelu"),
        (GEMMA, "sliding_window", None),
        (GEMMA, "layer_types", ["full_attention"]),
        (GEMMA, "_sliding_window_pattern", 3),
        (GEMMA, "rope_parameters.sliding_attention.rope_type", "linear"),
        (GEMMA, "rope_parameters.rope_theta", 5),
        (MOE, "use_sliding_window", True),
        (MOE, "mlp_only_layers", [0]),
        (MOE, "decoder_sparse_step", 2),
        (MOE, "num_experts_per_tok", 129),
        (MOE, "shared_expert_intermediate_size", 512),
        (MOE, "rope_scaling.type", "yarn"),
        (QWEN, "quantization_config", {"bits": 4}),
        (QWEN, "hidden_size", 1024),
        (QWEN, "text_config.model_type", "llama"),
        (QWEN, "text_config.dtype", "float16"),
        (QWEN, "text_config.attn_output_gate", False),
        (QWEN, "text_config.output_gate_type", "sigmoid"),
        (QWEN, "text_config.mamba_ssm_dtype", "bfloat16"),
        (QWEN, "text_config.linear_num_key_heads", 5),
        (QWEN, "text_config.linear_conv_kernel_dim", 1),
        (QWEN, "text_config.rope_theta", 10000),
        (QWEN, "text_config.partial_rotary_factor", None),
        (QWEN, "text_config.rope_scaling", {"rope_type": "default"}),
        (QWEN, "text_config.rope_parameters.mrope_interleaved", False),
        (QWEN, "text_config.rope_parameters.mrope_section", [16, 8, 8]),
        (QWEN, "text_config.rope_parameters.partial_rotary_factor", 1e308),
    ],
)
def test_a_setting_that_would_not_be_honoured_is_refused_by_name(name, path, value):
    with pytest.raises(specs.UnknownSpec, match=f'^config.json: (`{path}` is |the spec would ignore "{path}")'):
        made_from(changed(name, path, value))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "not valid JSON"),
        (b"\x80{}", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "JSON object"),
    ],
    ids=["empty", "binary", "deep", "list"],
)
def test_a_file_that_is_no_config_is_an_error(contents, message):
    with pytest.raises(specs.UnknownSpec, match=message):
        made_from(contents)


@pytest.mark.parametrize(("path", "cause"), [("gone.json", "No such file"), (".", "Is a directory")])
def test_a_file_that_cannot_be_read_is_an_error(path, cause):
    with pytest.raises(specs.UnknownSpec, match=re.escape(f"cannot read {path}: {cause}")):
        specs.from_config(Path(path))


def test_a_spelling_that_transformers_ignores_is_refused():
    with pytest.raises(specs.UnknownSpec, match="transformers ignores this spelling"):
        made_from({"model_type": "gemma3_text", "rope_scaling": {"type": "linear", "factor": 8.0}})
