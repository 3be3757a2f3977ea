"""Each family's config keys and weight names. Every table is read in both directions."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxformer.config import ModelConfig
from jaxformer.errors import InputError

Options = dict[str, Any]
_PLAIN = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu": "gelu"}
_PLAIN |= {"relu": "relu", "relu2": "relu_squared"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """How one `model_type` of Transformers maps to our models.

    Attributes:
        preset: the name of our preset, which gives every field that `keys` does not.
        classes: our model class for each of their architectures. The first of each is the one written.
        keys: for each of our fields, their key and its default.
        activations: their names for ours.
        fixed: their options that we implement only at one value.
        read, write: for what is more than a renaming.
        prefix: stands before the names of the body's weights, in a checkpoint that has a head.
        names: their layer for each of ours. `{}` is a block's number, and `#i` the i-th third of a fused layer.
        heads: the same, for names that never take the prefix.
        copies: names under which some checkpoints store a weight a second time.
        skipped: a pattern for buffers and for heads of pretraining tasks, which no model here uses.
        transposed: whether the blocks' matrices are stored as [outputs, inputs].
    """

    preset: str
    classes: dict[str, str]
    keys: dict[str, tuple[str, Any]]
    activations: dict[str, str]
    fixed: Options
    read: Callable[[Options], Options] = lambda options: {}
    write: Callable[[ModelConfig], Options] = lambda config: {}
    prefix: str
    names: dict[str, str]
    heads: dict[str, str]
    copies: dict[str, str] = dataclasses.field(default_factory=dict)
    skipped: str
    transposed: bool = True


def _block(ours: str, theirs: str, layers: dict[str, str]) -> dict[str, str]:
    return {f"{ours}/block_{{}}/{name}": f"{theirs}.{{}}.{other}" for name, other in layers.items()}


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
    activations=_PLAIN,
    fixed={"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    read=lambda options: {"attention_scale": None if options.get("scale_attn_weights", True) else 1.0},
    write=lambda config: {"scale_attn_weights": config.attention_scale != 1},
    prefix="transformer.",
    names={"tokens": "wte", "stack/positions": "wpe", "stack/final_norm": "ln_f"}
    | _block(
        "stack",
        "h",
        {
            "attention_norm": "ln_1",
            "attention/query": "attn.c_attn#0",
            "attention/key": "attn.c_attn#1",
            "attention/value": "attn.c_attn#2",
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


def _read_rotary(options: Options) -> Options:
    rope = {"rope_theta": options.get("rope_theta", 10_000.0)}
    rope |= options.get("rope_scaling") or options.get("rope_parameters") or {}
    kind, part = rope.get("rope_type", rope.get("type", "default")), rope.get("partial_rotary_factor", 1)
    if kind not in ("default", "linear", "llama3"):
        raise InputError(f"rope_scaling with the rope_type {kind} is not implemented; default, linear and llama3 are")
    if part != 1:
        raise InputError(f"partial_rotary_factor={part} is not implemented")
    fields = {"position_base": rope["rope_theta"], "rotary_stretch": 1.0 if kind == "default" else rope["factor"]}
    if kind == "llama3":
        fields["rotary_keep_below"] = rope["original_max_position_embeddings"] / rope["high_freq_factor"]
        fields["rotary_stretch_above"] = rope["original_max_position_embeddings"] / rope["low_freq_factor"]
    return fields


def _write_rotary(config: ModelConfig) -> Options:
    scaling: Options = {"rope_type": "linear", "factor": config.rotary_stretch}
    if config.rotary_keep_below and config.rotary_stretch_above:
        length = round(config.rotary_stretch_above)
        scaling |= {"rope_type": "llama3", "original_max_position_embeddings": length}
        scaling |= {"high_freq_factor": length / config.rotary_keep_below}
        scaling |= {"low_freq_factor": length / config.rotary_stretch_above}
    return {"rope_theta": config.position_base} | ({} if config.rotary_stretch == 1 else {"rope_scaling": scaling})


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
    read=_read_rotary,
    write=_write_rotary,
    prefix="model.",
    names={"tokens": "embed_tokens", "stack/final_norm": "norm"}
    | _block(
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

BERT = Family(
    preset="bert",
    classes={
        "BertModel": "Encoder",
        "BertForMaskedLM": "MaskedLM",
        "BertForPreTraining": "MaskedLM",
        "BertForSequenceClassification": "Classifier",
    },
    keys={
        "vocab_size": ("vocab_size", 30522),
        "d_model": ("hidden_size", 768),
        "num_heads": ("num_attention_heads", 12),
        "num_layers": ("num_hidden_layers", 12),
        "max_length": ("max_position_embeddings", 512),
        "d_ff": ("intermediate_size", 3072),
        "num_token_types": ("type_vocab_size", 2),
        "norm_epsilon": ("layer_norm_eps", 1e-12),
        "activation": ("hidden_act", "gelu"),
        "tie_embeddings": ("tie_word_embeddings", True),
        "attention_dropout": ("attention_probs_dropout_prob", 0.1),
        "embedding_dropout": ("hidden_dropout_prob", 0.1),
        "residual_dropout": ("hidden_dropout_prob", 0.1),
    },
    activations=_PLAIN,
    fixed={"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False},
    write=lambda config: {"type_vocab_size": config.num_token_types or 2},
    prefix="bert.",
    names={
        "tokens": "embeddings.word_embeddings",
        "types": "embeddings.token_type_embeddings",
        "stack/positions": "embeddings.position_embeddings",
        "stack/embedding_norm": "embeddings.LayerNorm",
        "pooler": "pooler.dense",
    }
    | _block(
        "stack",
        "encoder.layer",
        {
            "attention/query": "attention.self.query",
            "attention/key": "attention.self.key",
            "attention/value": "attention.self.value",
            "attention/output": "attention.output.dense",
            "attention_norm": "attention.output.LayerNorm",
            "feed_forward/hidden": "intermediate.dense",
            "feed_forward/output": "output.dense",
            "feed_forward_norm": "output.LayerNorm",
        },
    ),
    heads={
        "transform/dense": "cls.predictions.transform.dense",
        "transform/norm": "cls.predictions.transform.LayerNorm",
        "head": "cls.predictions.decoder",
        "classifier": "classifier",
    },
    copies={"cls.predictions.bias": "cls.predictions.decoder.bias"},
    skipped=r"embeddings\.(position|token_type)_ids|cls\.seq_relationship\.(weight|bias)",
)


def _t5_stack(stack: str, attentions: dict[str, str]) -> dict[str, str]:
    layers = {}
    for index, (ours, theirs) in enumerate(attentions.items()):
        layers[f"{ours}_norm"] = f"layer.{index}.layer_norm"
        layers |= {
            f"{ours}/{part}": f"layer.{index}.{theirs}.{part[0]}" for part in ("query", "key", "value", "output")
        }
    last = f"layer.{len(attentions)}"
    layers["feed_forward_norm"] = f"{last}.layer_norm"
    # A gated feed-forward calls its hidden layer wi_1.
    for ours, theirs in ("gate", "wi_0"), ("hidden", "wi{gated}"), ("output", "wo"):
        layers[f"feed_forward/{ours}"] = f"{last}.DenseReluDense.{theirs}"
    return _block(stack, f"{stack}.block", layers) | {
        f"{stack}/positions": f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{stack}/final_norm": f"{stack}.final_layer_norm",
    }


T5 = Family(
    preset="t5",
    classes={"T5ForConditionalGeneration": "EncoderDecoder", "T5WithLMHeadModel": "EncoderDecoder"},
    keys={
        "vocab_size": ("vocab_size", 32128),
        "d_model": ("d_model", 512),
        "num_heads": ("num_heads", 8),
        "head_dim": ("d_kv", 64),
        "num_layers": ("num_layers", 6),
        "num_decoder_layers": ("num_decoder_layers", None),
        "max_length": ("n_positions", 512),
        "d_ff": ("d_ff", 2048),
        "relative_buckets": ("relative_attention_num_buckets", 32),
        "relative_max_distance": ("relative_attention_max_distance", 128),
        "norm_epsilon": ("layer_norm_epsilon", 1e-6),
        "activation": ("feed_forward_proj", "relu"),
        "tie_embeddings": ("tie_word_embeddings", True),
        "start_id": ("decoder_start_token_id", 0),
        "dropout": ("dropout_rate", 0.1),
    },
    activations=_PLAIN | {"gated-gelu": "geglu", "gated-gelu_new": "geglu", "gated-silu": "swiglu"},
    fixed={},
    # Before Transformers 5 had a key for it, the logits were scaled exactly when the head was tied.
    read=lambda options: {
        "scale_logits": options.get("scale_decoder_outputs", options.get("tie_word_embeddings", True))
    },
    write=lambda config: {"scale_decoder_outputs": config.scale_logits, "is_encoder_decoder": True},
    prefix="",
    names={"tokens": "shared"}
    | _t5_stack("encoder", {"attention": "SelfAttention"})
    | _t5_stack("decoder", {"attention": "SelfAttention", "cross_attention": "EncDecAttention"}),
    heads={"head": "lm_head"},
    copies={"encoder.embed_tokens.weight": "shared.weight", "decoder.embed_tokens.weight": "shared.weight"},
    skipped=r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",
)

FAMILIES = {"gpt2": GPT2, "llama": LLAMA, "bert": BERT, "t5": T5}
