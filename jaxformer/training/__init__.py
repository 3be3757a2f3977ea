"""One loop for every task and every device layout."""

from jaxformer.training.loop import train
from jaxformer.training.result import TrainResult

__all__ = ["TrainResult", "train"]
