"""Beam search with a length penalty."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxformer.decoding.sampling import SamplingOptions, Step, mark_seen


class _Search(NamedTuple):
    length: Int[Array, ""]
    tokens: Int[Array, "batch beams new_tokens"]
    scores: Float[Array, "batch beams"]  # log-probabilities of the live beams, -inf for the others
    finished: Int[Array, "batch beams new_tokens"]
    finished_scores: Float[Array, "batch beams"]  # after the length penalty, best first
    seen: Bool[Array, "rows vocab"] | None
    state: Any


def beam_search(
    step: Step,
    state: Any,
    logits: Float[Array, "batch vocab"],
    seen: Bool[Array, "batch vocab"] | None,
    new_tokens: int,
    options: SamplingOptions,
    beams: int,
    length_penalty: float,
    early_stopping: bool,
) -> Int[Array, "batch new_tokens"]:
    """The found sequence with the highest log p / length ** length_penalty, where the end token counts as one.

    Each step keeps the `beams` likeliest sequences that go on. One that ends is kept only if it is among the `beams`
    likeliest of all. A row stops once no live sequence could beat the best finished one, at any length.

    With `early_stopping` it stops once it has `beams` finished sequences and its best live one, scored at its present
    length, beats none of them. One beam always does so, which makes it greedy decoding.
    """
    batch, vocab = logits.shape
    rows = jnp.arange(batch)[:, None]

    def take(tree: Any, indices: Array) -> Any:
        return jax.tree.map(lambda x: x[indices] if x.ndim else x, tree)

    def extend(search: _Search, logits: Array) -> _Search:
        length = search.length + 1
        log_probs = jax.nn.log_softmax(options.penalise(logits, search.seen))
        so_far = search.tokens.reshape(batch * beams, -1)
        log_probs = options.ban(log_probs, so_far, search.length).reshape(batch, beams, vocab)
        # Twice the width: even if every beam's best token ends it, enough candidates go on.
        candidates = (search.scores[..., None] + log_probs).reshape(batch, -1)
        scores, chosen = jax.lax.top_k(candidates, min(2 * beams, beams * vocab))
        parents, last = jnp.divmod(chosen, vocab)
        tokens = search.tokens[rows, parents].at[:, :, search.length].set(last)
        ended = options.ends(last) | (length == new_tokens)

        penalised = scores / length.astype(scores.dtype) ** length_penalty
        entering = jnp.where(ended, penalised, -jnp.inf)[:, :beams]
        finished_scores, best = jax.lax.top_k(jnp.concatenate([search.finished_scores, entering], axis=1), beams)
        finished = jnp.concatenate([search.finished, tokens[:, :beams]], axis=1)[rows, best]

        live_scores, live = jax.lax.top_k(jnp.where(ended, -jnp.inf, scores), beams)
        if early_stopping or beams == 1:
            hopeful = penalised[rows, live[:, :1]] > finished_scores[:, -1:]
        else:  # log p can only fall, so a sequence does best if its further tokens cost nothing
            best_length = jnp.where(length_penalty > 0, new_tokens, length + 1).astype(scores.dtype)
            hopeful = live_scores[:, :1] / best_length**length_penalty > finished_scores[:, :1]
        live_scores = jnp.where(hopeful, live_scores, -jnp.inf)
        seen, state = take((search.seen, search.state), (rows * beams + parents[rows, live]).ravel())
        seen = mark_seen(seen, last[rows, live].ravel())
        return _Search(length, tokens[rows, live], live_scores, finished, finished_scores, seen, state)

    def one_more(search: _Search) -> _Search:
        state, logits = step(search.state, search.tokens[:, :, search.length - 1].ravel())
        return extend(search._replace(state=state), logits)

    state, logits, seen = take((state, logits, seen), jnp.repeat(jnp.arange(batch), beams))
    tokens = jnp.full((batch, beams, new_tokens), options.filler, jnp.int32)
    nothing = jnp.full((batch, beams), -jnp.inf, logits.dtype)
    search = extend(_Search(jnp.int32(0), tokens, nothing.at[:, 0].set(0), tokens, nothing, seen, state), logits)
    return jax.lax.while_loop(lambda search: jnp.any(search.scores > -jnp.inf), one_more, search).finished[:, 0]
