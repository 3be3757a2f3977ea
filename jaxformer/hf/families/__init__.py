"""Each family's config keys and weight names. Every table is read in both directions."""

from jaxformer.hf.families import decoders, encoder_decoders, encoders
from jaxformer.hf.families.family import Family, Options

# By `model_type`. A model that several can represent is exported as the first.
FAMILIES = {
    "gpt2": decoders.GPT2,
    "llama": decoders.LLAMA,
    "mistral": decoders.MISTRAL,
    "qwen2": decoders.QWEN2,
    "qwen3": decoders.QWEN3,
    "qwen3_moe": decoders.QWEN3_MOE,
    "gemma3_text": decoders.GEMMA3,
    "gpt_neox": decoders.GPT_NEOX,
    "bert": encoders.BERT,
    "roberta": encoders.ROBERTA,
    "xlm-roberta": encoders.XLM_ROBERTA,
    "distilbert": encoders.DISTILBERT,
    "modernbert": encoders.MODERNBERT,
    "t5": encoder_decoders.T5,
    "bart": encoder_decoders.BART,
}

__all__ = ["FAMILIES", "Family", "Options"]
