"""One loop for every task and every device layout."""

from jaxformer.training.loop import TrainResult, train

__all__ = ["TrainResult", "train"]
