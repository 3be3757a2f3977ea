"""Predicting the next token of running text."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxformer.config import Config, ModelConfig
from jaxformer.data import windows
from jaxformer.data.instructions import holds_instructions
from jaxformer.data.preview import show_example
from jaxformer.data.tokenizing import load_tokens
from jaxformer.errors import InputError
from jaxformer.tasks.base import Batch, FileTask, Sums, padding_for
from jaxformer.tasks.instructions import InstructionTuning
from jaxformer.tasks.samples import continuation
from jaxformer.tokenization.tokenizers import Tokenizer

log = logging.getLogger(__name__)


class WindowTask(FileTask):
    """A task on windows of tokenised text. Each takes `config.sequence_length + lookahead` tokens."""

    lookahead = 0

    def setup(self, config: Config, tokenizer: Tokenizer | None) -> ModelConfig:
        self.config, self.length = config, config.sequence_length
        self.data = load_tokens(config.data, tokenizer)
        self.tokenizer = self.data.tokenizer
        train, valid = len(self.data.train), len(self.data.valid)
        if train < self.length + self.lookahead:
            raise InputError(
                f"{config.data.path} gives {train:,} training tokens, too few for a context of "
                f"{self.length} tokens; give more text, or lower model.max_length."
            )
        if valid <= self.lookahead:
            raise InputError(f"the validation text has {valid} token; give more text, or set data.valid_path.")
        self.examples_per_epoch = train / self.length
        starts = np.arange(0, valid - self.lookahead, self.length)
        cap = config.train.eval_tokens
        self.valid_starts = windows.spread(starts, cap and max(cap // self.length, 1))
        part = (
            "all of them"
            if len(starts) == len(self.valid_starts)
            else (f"{len(self.valid_starts):,} evenly spaced windows of them (train.eval_tokens)")
        )
        log.info(f"{train:,} training and {valid:,} validation tokens; validation scores {part}.")
        return self.sized_model()

    def rng(self, step: int) -> np.random.Generator:
        """The randomness of one step's batch."""
        return np.random.default_rng([self.config.seed, step, self.generation])  # a last 0 changes nothing


def next_token_batch(tokens: np.ndarray, starts: np.ndarray, length: int) -> Batch:
    """Windows with their next tokens. Padding follows all real tokens, so a causal model needs no mask for it."""
    rows, real = windows.rows_at(tokens, starts, length + 1)
    return {"inputs": rows[:, :-1], "targets": rows[:, 1:], "weights": real[:, 1:]}


class LanguageModeling(WindowTask):
    """Batches hold `inputs`, `targets` and `weights`, each `[batch, length]`. The data decides what they are.

    Running text gives windows. Prompts with completions, and chats, give padded examples: `weights` then marks the
    replies, and `mask` the real tokens.

    Attributes:
        chat_task: what serves those examples, if the data holds them.
    """

    lookahead = 1
    detects_chats = True
    chat_task: InstructionTuning | None = None

    def setup(self, config: Config, tokenizer: Tokenizer | None) -> ModelConfig:
        self.chat_task = chats = InstructionTuning() if self.detects_chats and holds_instructions(config.data) else None
        if chats is None:
            model = super().setup(config, tokenizer)
            first = np.asarray(self.data.train[: self.length + 1])
            show_example(self.tokenizer, (first[:1], False), (first[1:], True))
            return model
        chats.generation = self.generation
        model = chats.setup(config, tokenizer)
        self.config, self.length, self.tokenizer = config, config.sequence_length, chats.tokenizer
        self.examples_per_epoch, self.steps_per_dispatch = chats.examples_per_epoch, chats.steps_per_dispatch
        return model

    def read_rows(self, step: int, rows: slice) -> Batch:
        if self.chat_task:
            return self.chat_task.read_rows(step, rows)
        starts = self.rng(step).integers(len(self.data.train) - self.length, size=self.config.train.batch_size)
        return next_token_batch(self.data.train, starts[rows], self.length)

    def largest_batch(self) -> Batch:
        return self.chat_task.largest_batch() if self.chat_task and self.has_stock_batches else super().largest_batch()

    def valid_batches(self) -> Iterator[Batch]:
        if self.chat_task:
            yield from self.chat_task.valid_batches()
            return
        for starts in windows.in_batches(self.valid_starts, self.valid_batch_size, len(self.data.valid)):
            yield next_token_batch(self.data.valid, starts, self.length)

    def loss(self, model: Any, batch: Any, train: bool) -> Sums:
        # Of running text, only validation's last windows have padding: it is what follows the last scored token.
        real = None if train else (batch["weights"][..., ::-1] != 0).cumsum(axis=-1)[..., ::-1] > 0
        inputs = batch["inputs"], *padding_for(model, batch.get("mask", real))
        sums = self.token_loss(model, inputs, batch["targets"], batch["weights"], train)
        return sums | {"tokens": batch["mask"].sum()} if self.chat_task else sums

    def sample(self, model: Any, variables: Any) -> str:
        if self.chat_task:
            return self.chat_task.sample(model, variables)
        return continuation(self, model, variables, np.asarray(self.data.valid[: min(8, self.length)]).tolist())
