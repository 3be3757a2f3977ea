"""Turning a model's logits into tokens: filters, sampling and beam search."""

from jaxformer.decoding.filters import ban, min_p, repetition_penalty, top_k, top_p
from jaxformer.decoding.generation import generate, stream

__all__ = ["ban", "generate", "min_p", "repetition_penalty", "stream", "top_k", "top_p"]
