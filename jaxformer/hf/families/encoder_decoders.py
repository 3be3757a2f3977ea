"""The families with an encoder and a decoder."""

from jaxformer.config import ModelConfig
from jaxformer.errors import InputError
from jaxformer.hf.families.family import PLAIN, Family, Options, blocks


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
    return blocks(stack, f"{stack}.block", layers) | {
        f"{stack}/positions": f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{stack}/final_norm": f"{stack}.final_layer_norm",
    }


# Under (is_gated_act, dense_act_fn), which overrule feed_forward_proj.
_T5_ACTIVATIONS = {(False, theirs): ours for theirs, ours in PLAIN.items()}
_T5_ACTIVATIONS |= {(True, "gelu_new"): "geglu", (True, "gelu_pytorch_tanh"): "geglu"}
_T5_ACTIVATIONS |= {(True, "gelu"): "exact_geglu", (True, "silu"): "swiglu"}


def _read_t5(options: Options) -> Options:
    gated, _, name = (
        (options.get("feed_forward_proj") or "relu").replace("gated-gelu_new", "gated-gelu").rpartition("-")
    )
    name = options.get("dense_act_fn") or ("gelu_new" if gated and name == "gelu" else name)
    if (activation := _T5_ACTIVATIONS.get((options.get("is_gated_act", bool(gated)), name))) is None:
        raise InputError(f"dense_act_fn={name} is not implemented")
    # Before Transformers 5 had a key for it, the logits were scaled exactly when the head was tied.
    scaled = options.get("scale_decoder_outputs", options.get("tie_word_embeddings", True))
    return {"activation": activation, "scale_logits": scaled}


def _write_t5(config: ModelConfig) -> Options:
    gated, name = next(
        (theirs for theirs, ours in _T5_ACTIVATIONS.items() if ours == config.activation), (False, "relu")
    )
    activation = {"is_gated_act": gated, "dense_act_fn": name, "feed_forward_proj": "gated-" * gated + name}
    return activation | {"scale_decoder_outputs": config.scale_logits, "is_encoder_decoder": True}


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
    activations=PLAIN | {"gated-gelu": "geglu", "gated-gelu_new": "geglu", "gated-silu": "swiglu"},
    fixed={},
    read=_read_t5,
    write=_write_t5,
    prefix="",
    names={"tokens": "shared"}
    | _t5_stack("encoder", {"attention": "SelfAttention"})
    | _t5_stack("decoder", {"attention": "SelfAttention", "cross_attention": "EncDecAttention"}),
    heads={"head": "lm_head"},
    tied={"encoder.embed_tokens.weight": "shared.weight", "decoder.embed_tokens.weight": "shared.weight"},
    skipped=r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",
)


def _bart_stack(stack: str, attentions: dict[str, str]) -> dict[str, str]:
    layers = {"feed_forward/hidden": "fc1", "feed_forward/output": "fc2", "feed_forward_norm": "final_layer_norm"}
    projections = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "output": "out_proj"}
    for ours, theirs in attentions.items():
        layers[f"{ours}_norm"] = f"{theirs}_layer_norm"
        layers |= {f"{ours}/{part}": f"{theirs}.{name}" for part, name in projections.items()}
    own = {f"{stack}/positions": f"{stack}.embed_positions", f"{stack}/embedding_norm": f"{stack}.layernorm_embedding"}
    return own | blocks(stack, f"{stack}.layers", layers)


def _read_bart(options: Options) -> Options:
    for size, default in ("ffn_dim", 4096), ("attention_heads", 16):
        if (own := options.get(f"decoder_{size}", default)) != options.get(f"encoder_{size}", default):
            raise InputError(f"decoder_{size}={own} is not implemented; it has to equal the encoder's")
    return {"head_bias": True}


BART = Family(
    preset="bart",
    classes={
        "BartForConditionalGeneration": "EncoderDecoder",
        "BartModel": "EncoderDecoder",
        "BartForSequenceClassification": "EncoderDecoderClassifier",
    },
    keys={
        "vocab_size": ("vocab_size", 50265),
        "d_model": ("d_model", 1024),
        "num_heads": ("encoder_attention_heads", 16),
        "num_layers": ("encoder_layers", 12),
        "num_decoder_layers": ("decoder_layers", 12),
        "max_length": ("max_position_embeddings", 1024),
        "d_ff": ("encoder_ffn_dim", 4096),
        "activation": ("activation_function", "gelu"),
        "scale_embeddings": ("scale_embedding", False),
        "start_id": ("decoder_start_token_id", 2),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.0),
        "hidden_dropout": ("activation_dropout", 0.0),
        "classifier_dropout": ("classifier_dropout", 0.0),
    },
    activations=PLAIN,
    fixed={},
    read=_read_bart,
    write=lambda config: {
        "decoder_ffn_dim": config.hidden_size,
        "decoder_attention_heads": config.num_heads,
        "is_encoder_decoder": True,
        "pad_token_id": 1,
        "eos_token_id": 2,
    },
    prefix="model.",
    names={"tokens": "shared"}
    | _bart_stack("encoder", {"attention": "self_attn"})
    | _bart_stack("decoder", {"attention": "self_attn", "cross_attention": "encoder_attn"}),
    heads={"head": "lm_head", "head/bias": "final_logits_bias"},
    classifier_heads={"pooler": "classification_head.dense", "classifier": "classification_head.out_proj"},
    tied=T5.tied,
    skipped=r"(en|de)coder\.version",
    unused_positions=2,
    optional={"head_bias": "head/bias", "pooler": "pooler/kernel"},
)
