"""Predicting one label for a text."""

import logging
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxformer.config import Config, DataConfig, ModelConfig
from jaxformer.data.examples import Rows, Sequences, read_table
from jaxformer.data.tables import class_ids, class_names, label_key
from jaxformer.errors import InputError
from jaxformer.nn.losses import summed_cross_entropy
from jaxformer.nn.models import Classifier
from jaxformer.tasks.base import Batch, Sums
from jaxformer.tasks.examples import ExampleTask
from jaxformer.tokenization.tokenizers import Tokenizer

log = logging.getLogger(__name__)


class Labelled:
    """Tokenised texts with their classes."""

    def __init__(self, rows: Rows, tokenizer: Tokenizer, labels: Sequence[str], limit: int, source: str) -> None:
        self.classes = np.array(class_ids((label for _, label in rows), labels, source), np.int32)
        self.texts = Sequences.of_texts((text for text, _ in rows), tokenizer, limit, f"texts of {source}")
        self.lengths = self.texts.lengths

    def batch(self, indices: np.ndarray, width: int) -> Batch:
        inputs, mask = self.texts.padded(indices, width)
        return {"inputs": inputs, "mask": mask, "targets": self.classes[indices], "weights": indices >= 0}


class Classification(ExampleTask):
    """Batches hold `inputs` and `mask`, and one of `targets` and `weights` for each text. Logs `accuracy` too."""

    model_class = Classifier

    def read(self, path: str, target_path: str | None, data: DataConfig) -> Rows:
        return read_table(path, ["text", "label"], data)

    def texts(self, row: tuple[Any, ...]) -> Sequence[str]:
        return row[:1]

    def setup(self, config: Config, tokenizer: Tokenizer | None) -> ModelConfig:
        train, valid = self.read_splits(config, tokenizer)
        path, valid_path = config.data.path, config.data.valid_path
        # A rare label may occur only in the held-out rows. That is our split's doing, not an error in the file.
        labels = self.labels = class_names(label for _, label in (train if valid_path else train + valid))
        if len(labels) < 2:
            raise InputError(f"{path} has only the label {labels[0]!r}; a classifier needs two or more.")
        if len(labels) > 20 and len({label_key(label) for _, label in train}) > 0.9 * len(train):
            raise InputError(f"nearly every row of {path} has a label of its own; check data.label_column.")
        if config.model.num_classes not in (None, len(labels)):
            raise InputError(f"model.num_classes={config.model.num_classes}, but {path} has {len(labels)}; unset it.")
        limit = config.sequence_length
        self.use(
            examples := Labelled(train, self.tokenizer, labels, limit, path),
            Labelled(valid, self.tokenizer, labels, limit, valid_path or f"the held-out part of {path}"),
        )
        counts = np.bincount(examples.classes, minlength=len(labels))
        shown = ", ".join(f"{label} ({count:,})" for label, count in zip(labels[:20], counts, strict=False))
        log.info(f"{len(labels)} classes in the training rows: {shown}")
        words = [label for label in labels if label_key(label)[0]]
        if 0 < len(words) < len(labels):
            log.warning(f"{path} has numbers as labels, but also {words[0]!r}, which becomes a class of its own.")
        return self.sized_model(num_classes=len(labels))

    def loss(self, model: Any, batch: Any, train: bool) -> Sums:
        logits = model(batch["inputs"], batch["mask"], train=train)
        targets, weights = batch["targets"], batch["weights"]
        smoothing = self.config.train.label_smoothing if train else 0.0
        return {
            "loss": summed_cross_entropy(logits, targets, weights, smoothing),
            "weight": weights.sum(),
            "accuracy": jnp.sum(weights & (logits.argmax(axis=-1) == targets)),
            "tokens": batch["mask"].sum(),
        }
