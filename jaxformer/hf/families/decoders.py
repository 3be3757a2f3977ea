"""The families of causal language models."""

from jaxformer.config import ModelConfig, derived
from jaxformer.hf.families.family import PLAIN, Family, Options, blocks
from jaxformer.hf.families.positions import layer_types, read_rope, read_two_ropes, read_windows, write_rope

GPT2 = Family(
    preset="gpt2",
    classes={"GPT2LMHeadModel": "GPT", "GPT2Model": "GPT"},
    keys={
        "vocab_size": ("vocab_size", 50257),
        "d_model": ("n_embd", 768),
        "num_heads": ("n_head", 12),
        "num_layers": ("n_layer", 12),
        "max_length": ("n_positions", 1024),
        "d_ff": ("n_inner", None),
        "norm_epsilon": ("layer_norm_epsilon", 1e-5),
        "activation": ("activation_function", "gelu_new"),
        "tie_embeddings": ("tie_word_embeddings", True),
        "embedding_dropout": ("embd_pdrop", 0.1),
        "attention_dropout": ("attn_pdrop", 0.1),
        "residual_dropout": ("resid_pdrop", 0.1),
    },
    activations=PLAIN,
    fixed={"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    read=lambda options: {"attention_scale": None if options.get("scale_attn_weights", True) else 1.0},
    write=lambda config: {"scale_attn_weights": derived.score_scale(config) != 1},
    prefix="transformer.",
    names={"tokens": "wte", "stack/positions": "wpe", "stack/final_norm": "ln_f"}
    | blocks(
        "stack",
        "h",
        {
            "attention_norm": "ln_1",
            "attention/query": "attn.c_attn#0/3",
            "attention/key": "attn.c_attn#1/3",
            "attention/value": "attn.c_attn#2/3",
            "attention/output": "attn.c_proj",
            "feed_forward_norm": "ln_2",
            "feed_forward/hidden": "mlp.c_fc",
            "feed_forward/output": "mlp.c_proj",
        },
    ),
    heads={"head": "lm_head"},
    skipped=r"h\.\d+\.attn\.(masked_)?bias",
    transposed=False,
)


LLAMA = Family(
    preset="llama",
    classes={"LlamaForCausalLM": "GPT", "LLaMAForCausalLM": "GPT", "LlamaModel": "GPT"},
    keys={
        "vocab_size": ("vocab_size", 32000),
        "d_model": ("hidden_size", 4096),
        "num_heads": ("num_attention_heads", 32),
        "num_kv_heads": ("num_key_value_heads", None),
        "head_dim": ("head_dim", None),
        "num_layers": ("num_hidden_layers", 32),
        "max_length": ("max_position_embeddings", 2048),
        "d_ff": ("intermediate_size", 11008),
        "norm_epsilon": ("rms_norm_eps", 1e-6),
        "activation": ("hidden_act", "silu"),
        "attention_bias": ("attention_bias", False),
        "feed_forward_bias": ("mlp_bias", False),
        "tie_embeddings": ("tie_word_embeddings", False),
        "attention_dropout": ("attention_dropout", 0.0),
    },
    activations={"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu", "gelu_new": "geglu"},
    fixed={"rope_interleaved": False, "partial_rotary_factor": 1.0},
    read=read_rope,
    write=write_rope,
    prefix="model.",
    names={"tokens": "embed_tokens", "stack/final_norm": "norm"}
    | blocks(
        "stack",
        "layers",
        {
            "attention_norm": "input_layernorm",
            "attention/query": "self_attn.q_proj",
            "attention/key": "self_attn.k_proj",
            "attention/value": "self_attn.v_proj",
            "attention/output": "self_attn.o_proj",
            "feed_forward_norm": "post_attention_layernorm",
            "feed_forward/gate": "mlp.gate_proj",
            "feed_forward/hidden": "mlp.up_proj",
            "feed_forward/output": "mlp.down_proj",
        },
    ),
    heads={"head": "lm_head"},
    skipped=r".*rotary_emb\.inv_freq",
)


def _window(options: Options, layers: int, on: bool = True, **usual: int) -> Options:
    window = options.get("sliding_window", 4096) if on else None
    return read_windows(options, window, options.get("num_hidden_layers", layers), **usual)


MISTRAL = LLAMA.variant(
    classes={"MistralForCausalLM": "GPT", "MistralModel": "GPT"},
    keys={
        "num_kv_heads": ("num_key_value_heads", 8),
        "max_length": ("max_position_embeddings", 131072),
        "d_ff": ("intermediate_size", 14336),
        "attention_bias": ...,
        "feed_forward_bias": ...,
    },
    read=lambda options: read_rope(options) | _window(options, 32),
    write=lambda config: write_rope(config) | {"sliding_window": config.window},
)


def _read_qwen(options: Options, layers: int = 32) -> Options:
    on = bool(options.get("use_sliding_window"))
    return read_rope(options) | _window(options, layers, on, window_from=options.get("max_window_layers", 28))


def _write_qwen(config: ModelConfig) -> Options:
    window = {"use_sliding_window": bool(config.window), "sliding_window": config.window}
    return write_rope(config) | window | {"layer_types": layer_types(config)}


QWEN2 = MISTRAL.variant(
    preset="qwen2",
    classes={"Qwen2ForCausalLM": "GPT", "Qwen2Model": "GPT"},
    keys={
        "vocab_size": ("vocab_size", 151936),
        "num_kv_heads": ("num_key_value_heads", None),
        "max_length": ("max_position_embeddings", 32768),
        "d_ff": ("intermediate_size", 22016),
    },
    read=_read_qwen,
    write=_write_qwen,
)

_QK_NORMS = blocks("stack", "layers", {f"attention/{x}_norm": f"self_attn.{x[0]}_norm" for x in ("query", "key")})

QWEN3 = QWEN2.variant(
    preset="qwen3",
    classes={"Qwen3ForCausalLM": "GPT", "Qwen3Model": "GPT"},
    keys={"head_dim": ("head_dim", 128), "attention_bias": ("attention_bias", False)},
    names=_QK_NORMS,
)


def _read_qwen3_moe(options: Options) -> Options:
    active = options.get("num_experts_per_tok", 8)  # their balance loss is this, where ours is 1
    fields = {"balance_weight": options.get("router_aux_loss_coef", 0.001) * active}
    fields["num_experts"] = options.get("num_local_experts") or options.get("num_experts", 128)
    return fields | _read_qwen(options | {"layer_types": None, "max_window_layers": 0}, 24)


def _write_qwen3_moe(config: ModelConfig) -> Options:
    weight = config.balance_weight / derived.active_experts(config)
    options = _write_qwen(config) | {"num_experts": config.num_experts or 1, "router_aux_loss_coef": weight}
    return {key: value for key, value in options.items() if key != "layer_types"}


QWEN3_MOE = QWEN3.variant(
    classes={"Qwen3MoeForCausalLM": "GPT", "Qwen3MoeModel": "GPT"},
    keys={
        "d_model": ("hidden_size", 2048),
        "num_layers": ("num_hidden_layers", 24),
        "num_kv_heads": ("num_key_value_heads", 4),
        "head_dim": ("head_dim", None),
        "d_ff": ("moe_intermediate_size", 768),
        "experts_per_token": ("num_experts_per_tok", 8),
        "normalize_gates": ("norm_topk_prob", False),
    },
    fixed={"decoder_sparse_step": 1, "mlp_only_layers": None},
    read=_read_qwen3_moe,
    write=_write_qwen3_moe,
    names=blocks(
        "stack",
        "layers",
        {
            "feed_forward/router": "mlp.gate",
            "feed_forward/gate": "mlp.experts.{expert}.gate_proj",
            "feed_forward/hidden": "mlp.experts.{expert}.up_proj",
            "feed_forward/output": "mlp.experts.{expert}.down_proj",
        },
    ),
)


def _read_gemma3(options: Options) -> Options:
    fields = read_two_ropes(options, options.get("rope_theta", 1e6), options.get("rope_local_base_freq", 1e4))
    fields |= _window(options, 26, global_every=options.get("sliding_window_pattern", 6))
    return fields | {"attention_scale": options.get("query_pre_attn_scalar", 256) ** -0.5}


def _write_gemma3(config: ModelConfig) -> Options:
    return write_rope(config) | {
        "rope_local_base_freq": config.window_position_base or config.position_base,
        "sliding_window": config.window or config.max_length,
        "layer_types": layer_types(config),
        "query_pre_attn_scalar": max(round(derived.score_scale(config) ** -2), 1),
    }


GEMMA3 = QWEN3.variant(
    preset="gemma3",
    classes={"Gemma3ForCausalLM": "GPT", "Gemma3TextModel": "GPT"},
    keys={
        "vocab_size": ("vocab_size", 262208),
        "d_model": ("hidden_size", 2304),
        "num_heads": ("num_attention_heads", 8),
        "num_kv_heads": ("num_key_value_heads", 4),
        "head_dim": ("head_dim", 256),
        "num_layers": ("num_hidden_layers", 26),
        "max_length": ("max_position_embeddings", 131072),
        "d_ff": ("intermediate_size", 9216),
        "activation": ("hidden_activation", "gelu_pytorch_tanh"),
        "tie_embeddings": ("tie_word_embeddings", True),
    },
    fixed=dict.fromkeys(("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")),
    read=_read_gemma3,
    write=_write_gemma3,
    names=blocks(
        "stack",
        "layers",
        {
            "attention_output_norm": "post_attention_layernorm",
            "feed_forward_norm": "pre_feedforward_layernorm",
            "feed_forward_output_norm": "post_feedforward_layernorm",
        },
    ),
    gain_offset=1.0,
)

GPT_NEOX = Family(
    preset="gpt_neox",
    classes={"GPTNeoXForCausalLM": "GPT", "GPTNeoXModel": "GPT"},
    keys={
        "vocab_size": ("vocab_size", 50432),
        "d_model": ("hidden_size", 6144),
        "num_heads": ("num_attention_heads", 64),
        "num_layers": ("num_hidden_layers", 44),
        "max_length": ("max_position_embeddings", 2048),
        "d_ff": ("intermediate_size", 24576),
        "norm_epsilon": ("layer_norm_eps", 1e-5),
        "activation": ("hidden_act", "gelu"),
        "parallel_residual": ("use_parallel_residual", True),
        "attention_bias": ("attention_bias", True),
        "tie_embeddings": ("tie_word_embeddings", False),
        "attention_dropout": ("attention_dropout", 0.0),
        "embedding_dropout": ("hidden_dropout", 0.0),
        "residual_dropout": ("hidden_dropout", 0.0),
    },
    activations=PLAIN,
    fixed={},
    read=lambda options: read_rope(
        options | {"rope_theta": options.get("rotary_emb_base", 10_000.0)}, fraction=options.get("rotary_pct", 0.25)
    ),
    write=lambda config: (
        write_rope(config) | {"rotary_emb_base": config.position_base, "rotary_pct": config.rotary_fraction}
    ),
    prefix="gpt_neox.",
    names={"tokens": "embed_in", "stack/final_norm": "final_layer_norm"}
    | blocks(
        "stack",
        "layers",
        {
            "attention_norm": "input_layernorm",
            "attention/query": "attention.query_key_value#0/3",
            "attention/key": "attention.query_key_value#1/3",
            "attention/value": "attention.query_key_value#2/3",
            "attention/output": "attention.dense",
            "feed_forward_norm": "post_attention_layernorm",
            "feed_forward/hidden": "mlp.dense_h_to_4h",
            "feed_forward/output": "mlp.dense_4h_to_h",
        },
    ),
    heads={"head": "embed_out"},
    copies={"lm_head.weight": "embed_out.weight"},
    skipped=r"layers\.\d+\.attention\.((masked_)?bias|rotary_emb\.inv_freq)",
    fused_by_head=True,
)
