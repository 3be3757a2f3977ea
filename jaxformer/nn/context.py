"""All that an attention layer is told besides its input."""

import dataclasses
from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float, Int

from jaxformer.errors import InputError
from jaxformer.nn.cache import LayerCache
from jaxformer.ops import Mask

_KEEP: Any = object()


class Rules(NamedTuple):
    """A mask that is no more than causality and padding, as the two of them."""

    causal: bool
    real_keys: Bool[Array, "*batch keys"] | None


@dataclasses.dataclass(frozen=True, init=False)
class Context:
    """Change it with `dataclasses.replace`. There, and here, `mask=` takes an array or a `Mask` as the `visibility`.

    Attributes:
        visibility: the one description of which keys each query sees. `mask`, `causal` and `rules` are read off it.
        positions, key_positions: each query's and each key's position, counted in real tokens.
        memory: where keys and values come from in cross-attention.
        cache: the layer's KV cache, while decoding.
        train: whether dropout is on.
        bias: to add to the scores, from relative positions.
        layer: the block's number in its stack.
        token_mask: True at the real ones of the layer's own tokens.
        document_starts: True at a row's first real token, and at that of each packed document.
    """

    visibility: Mask
    positions: Int[Array, "*#batch queries"]
    key_positions: Int[Array, "*#batch keys"]
    memory: Float[Array, "*batch keys d_model"] | None
    cache: LayerCache | None
    train: bool
    bias: Float[Array, "*#batch heads queries keys"] | None
    layer: int | None
    token_mask: Bool[Array, "*batch length"]
    document_starts: Bool[Array, "*batch length"]

    def __init__(
        self,
        mask: Mask | Array | None = _KEEP,
        causal: bool | None = None,
        positions: Array | None = None,
        memory: Array | None = None,
        cache: LayerCache | None = None,
        train: bool = False,
        bias: Array | None = None,
        made_of: object = None,
        *,
        key_positions: Array | None = None,
        visibility: Mask | None = None,
        layer: int | None = None,
        token_mask: Array | None = None,
        document_starts: Array | None = None,
    ) -> None:
        # An array is complete, so `causal` and `made_of`, which describe one, have nothing to add to it.
        if mask is not _KEEP and mask is not None:
            visibility = mask if isinstance(mask, Mask) else Mask(pattern=mask)
        elif mask is None or visibility is None:
            visibility = Mask(bool(causal))
        elif causal not in (None, visibility.triangular):
            raise InputError("causal= only reports on a context's mask; to change that, give mask=.")
        if cache is not None and visibility.triangular:  # the first query follows the cached tokens
            visibility = dataclasses.replace(visibility, offset=cache.index)
        values = visibility, positions, key_positions, memory, cache, train, bias, layer, token_mask, document_starts
        for field, value in zip(dataclasses.fields(Context), values, strict=True):
            object.__setattr__(self, field.name, value)

    @property
    def mask(self) -> Bool[Array, "*#batch #heads #queries keys"] | None:
        """True where a query sees a key, with causality, padding, segments and any window in it. None if all do."""
        if self.positions is None or self.key_positions is None:  # only causality needs them; `Attention` fills them in
            return dataclasses.replace(self.visibility, causal=False, window=None).dense(1, 1)
        return self.visibility.dense(self.positions.shape[-1], self.key_positions.shape[-1])

    @property
    def causal(self) -> bool:
        """Whether `mask` is known to hide all that lies above its diagonal."""
        return self.visibility.triangular

    @property
    def rules(self) -> Rules | None:
        """What `mask` amounts to, if that is only causality and padding."""
        seen = self.visibility
        simple = seen.pattern is None and seen.segments is None and not seen.window and seen.causal == seen.triangular
        return Rules(seen.causal, seen.real_keys) if simple else None

    @property
    def made_of(self) -> tuple[Array | None, Rules] | None:
        """`mask` with its `rules`, if it has any."""
        return None if self.rules is None else (self.mask, self.rules)
