"""Predicting a tag for each word, such as the kind of entity that it is part of. A word's first token carries it."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxformer.config import Config, DataConfig, ModelConfig
from jaxformer.data.batching import Sequences
from jaxformer.data.labels import class_ids, class_names
from jaxformer.data.preview import show_example
from jaxformer.data.tagged import Sentence, read_tagged
from jaxformer.errors import InputError
from jaxformer.nn.models import TokenClassifier
from jaxformer.tasks.base import Batch, Sums
from jaxformer.tasks.classification import class_sums, require_classes
from jaxformer.tasks.examples import ExampleTask
from jaxformer.tokenization.tokenizers import Tokenizer

log = logging.getLogger(__name__)


class Passages:
    """Tokenised texts. One that is too long takes several rows, each with the model's special tokens around it.

    Attributes:
        spans: for each text, the (start, end) in it of each of its own tokens.
        places: for each text, the (row, position) of each of those.
    """

    def __init__(self, texts: Iterable[str], tokenizer: Tokenizer, limit: int) -> None:
        rows: list[np.ndarray] = []
        self.spans: list[np.ndarray] = []
        self.places: list[np.ndarray] = []
        for text in texts:
            ids, spans = tokenizer.encode_spans(text)
            own = np.flatnonzero(spans[:, 0] >= 0)
            first, stop = (own[0], own[-1] + 1) if len(own) else (0, 0)
            if (room := limit - len(ids) + len(own)) < 1:
                raise InputError(f"{limit} tokens leave no room beside the special ones; raise model.max_length.")
            row, position = np.divmod(np.arange(len(own)), room)
            self.spans.append(spans[own])
            self.places.append(np.stack([len(rows) + row, first + position], axis=-1))
            parts = (ids[start : min(start + room, stop)] for start in range(first, stop, room))
            rows += [np.concatenate([ids[:first], part, ids[stop:]]) for part in parts]
        if long := sum(len(places) > 0 and places[0, 0] != places[-1, 0] for places in self.places):
            log.warning(f"{long:,} of {len(self.places):,} texts are over {limit} tokens, and are read in parts.")
        self.rows = Sequences(rows, limit, "rows")

    def first_tokens(self, index: int, words: Sequence[str]) -> np.ndarray:
        """For a text that is `words` with a space between each two: each one's first token, or -1 if it has none."""
        lengths, spans = np.array(list(map(len, words))), np.concatenate([self.spans[index], [[2**62, 2**62]]])
        ends = np.cumsum(lengths + 1) - 1
        first = np.searchsorted(np.maximum.accumulate(spans[:, 1]), ends - lengths, side="right")
        return np.where((spans[first, 0] < ends) & (lengths > 0), first, -1)


class Tagged:
    """Tokenised sentences, with each word's class at its first token."""

    def __init__(
        self, sentences: Sequence[Sentence], tokenizer: Tokenizer, labels: Sequence[str], limit: int, source: str
    ) -> None:
        passages = Passages((" ".join(words) for words, _ in sentences), tokenizer, limit)
        classes = iter(class_ids([tag for _, tags in sentences for tag in tags], labels, source))
        targets = [np.full(length, -1) for length in passages.rows.lengths]
        for index, (words, _) in enumerate(sentences):
            for token, target in zip(passages.first_tokens(index, words), classes, strict=False):
                if token >= 0:
                    row, position = passages.places[index][token]
                    targets[row][position] = target
        if not targets:
            raise InputError(f"no word of {source} has a token.")
        self.tokens, self.targets, self.lengths = (
            passages.rows,
            Sequences(targets, limit, "tags"),
            passages.rows.lengths,
        )

    def batch(self, indices: np.ndarray, width: int) -> Batch:
        (inputs, mask), (targets, _) = self.tokens.padded(indices, width), self.targets.padded(indices, width)
        return {"inputs": inputs, "mask": mask, "targets": np.maximum(targets, 0), "weights": mask & (targets >= 0)}


class TokenClassification(ExampleTask):
    """Batches hold `inputs`, `mask`, `targets`, and `weights` at each word's first token. Logs `accuracy` too."""

    model_class = TokenClassifier

    def read(self, path: str, target_path: str | None, data: DataConfig) -> list[Any]:
        return read_tagged(path, data)

    def texts(self, row: tuple[Any, ...]) -> Sequence[str]:
        return [" ".join(row[0])]

    def setup(self, config: Config, tokenizer: Tokenizer | None) -> ModelConfig:
        splits: Any = self.read_splits(config, tokenizer)
        path, valid_path = config.data.path, config.data.valid_path
        # A rare tag may occur only in the validation data, where it is an error of the model's and not of the file's.
        labels = self.labels = class_names((tag for _, tags in itertools.chain(*splits) for tag in tags), path)
        if len(labels) < 2:
            raise InputError(f"{path} has only the tag {labels[0]!r}; check data.label_column.")
        require_classes(config, len(labels))
        common = self.tokenizer, labels, config.sequence_length
        self.use(examples := Tagged(splits[0], *common, path), Tagged(splits[1], *common, valid_path or path))
        tags = " ".join(labels[target] for target in examples.targets[0] if target >= 0)
        show_example(self.tokenizer, (examples.tokens[0], False), (" -> ", False), (tags, True))
        log.info(f"{len(labels)} tags: {', '.join(labels[:40])}")
        if all(label.isdigit() for label in labels):
            log.warning(f"the tags of {path} are numbers, which mark no entities; write them as B-PER, I-PER and O.")
        return self.sized_model(num_classes=len(labels))

    def loss(self, model: Any, batch: Any, train: bool) -> Sums:
        logits = model(batch["inputs"], batch["mask"], train=train)
        return class_sums(logits, batch, self.config.train.label_smoothing * train)
