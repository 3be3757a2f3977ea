"""All that an attention layer is told besides its input."""

import dataclasses
from typing import Any

from jaxtyping import Array, Bool, Float, Int

from jaxformer.nn.cache import LayerCache
from jaxformer.ops import Mask

_KEEP: Any = object()


@dataclasses.dataclass(frozen=True, init=False)
class Context:
    """Change it with `dataclasses.replace`. There, and here, `mask=` takes an array or a `Mask` as the `visibility`.

    Attributes:
        visibility: the one description of which keys each query sees. `mask` is read off it.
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

    def __init__(self, mask: Mask | Array | None = _KEEP, **fields: Any) -> None:
        if unknown := fields.keys() - (names := self.__dataclass_fields__.keys()):
            raise TypeError(f"a Context has no {min(unknown)}; it takes mask, {', '.join(names)}.")
        visibility = fields.get("visibility", Mask())
        if mask is not _KEEP:
            visibility = mask if isinstance(mask, Mask) else Mask(pattern=mask)
        if fields.get("cache") is not None and visibility.triangular:  # the first query follows the cached tokens
            visibility = dataclasses.replace(visibility, offset=fields["cache"].index)
        vars(self).update(dict.fromkeys(names) | {"train": False} | fields | {"visibility": visibility})

    @property
    def mask(self) -> Bool[Array, "*#batch #heads #queries keys"] | None:
        """True where a query sees a key, with causality, padding, segments and any window in it. None if all do."""
        if self.positions is None or self.key_positions is None:  # only causality needs them; `Attention` fills them in
            return dataclasses.replace(self.visibility, causal=False, window=None).dense(1, 1)
        return self.visibility.dense(self.positions.shape[-1], self.key_positions.shape[-1])
