"""`jf.plots`: the public name of `analysis/plots.py`."""

from jaxformer.analysis.plots import (
    attention,
    attention_grid,
    heat_map,
    losses,
    mask,
    position_curves,
    positions,
    schedule,
)

__all__ = ["attention", "attention_grid", "heat_map", "losses", "mask", "position_curves", "positions", "schedule"]
