"""What `jaxformer eval` and `jf.evaluate` are asked for."""

import dataclasses
import numbers

from jaxformer.config import DataConfig
from jaxformer.errors import InputError


@dataclasses.dataclass(frozen=True)
class Request:
    """What to score: `data.path`, with `data.target_path` as references. `limit` counts examples or windows."""

    data: DataConfig
    limit: int | None = None
    batch_size: int | None = None
    beams: int | None = None
    length_penalty: float | None = None
    stride: int | None = None
    window: int | None = None
    reference_model: str | None = None
    chat: bool = False
    check: bool = True
    ignore_generation_config: bool = False

    def __post_init__(self) -> None:
        for name in "limit", "batch_size", "beams", "stride", "window":
            if (value := getattr(self, name)) is not None and not (
                isinstance(value, numbers.Integral) and int(value) >= 1
            ):
                raise InputError(f"{name}={value!r} is not allowed; use a whole number of at least 1.")
