"""Instruction tuning: next-token loss on the replies only."""

import logging
from typing import Any

import numpy as np

from jaxformer.config import Config, DataConfig, ModelConfig
from jaxformer.data.chats import encode_instruction, read_instructions
from jaxformer.data.examples import Rows, Sequences
from jaxformer.errors import InputError
from jaxformer.tasks.base import Batch, Sums
from jaxformer.tasks.examples import ExampleTask
from jaxformer.tasks.samples import continuation
from jaxformer.tokenization.tokenizers import Tokenizer

log = logging.getLogger(__name__)


class Instructions:
    """Tokenised examples, with a mark on each token of a reply."""

    def __init__(self, rows: Rows, tokenizer: Tokenizer, limit: int, split: str) -> None:
        examples = [list(encode_instruction(tokenizer, row)) for row in rows]
        self.first_prompt = examples[0][0][0]
        joined = ([token for ids, _ in pieces for token in ids] for pieces in examples)
        self.tokens = Sequences(joined, limit + 1, f"{split} examples")
        marks = [[is_reply for ids, is_reply in pieces for _ in ids][: limit + 1] for pieces in examples]
        if not any(map(any, marks)):
            raise InputError(f"no {split} example has a reply within its first {limit} tokens; raise model.max_length.")
        self.replies, self.lengths = Sequences(marks, limit + 1, ""), self.tokens.lengths - 1

    def batch(self, indices: np.ndarray, width: int) -> Batch:
        (tokens, real), (replies, _) = self.tokens.padded(indices, width + 1), self.replies.padded(indices, width + 1)
        return {"inputs": tokens[:, :-1], "mask": real[:, 1:], "targets": tokens[:, 1:], "weights": replies[:, 1:] > 0}


class InstructionTuning(ExampleTask):
    """What `LanguageModeling` does with records of prompt and completion, or of chat messages."""

    def read(self, path: str, target_path: str | None, data: DataConfig) -> Rows:
        return read_instructions(path, data)

    def texts(self, row: tuple[Any, ...]) -> list[str]:
        return [part if isinstance(part, str) else part["content"] for part in row]

    def setup(self, config: Config, tokenizer: Tokenizer | None) -> ModelConfig:
        train, valid = self.read_splits(config, tokenizer)
        common = self.tokenizer, config.sequence_length
        self.held_out = Instructions(valid, *common, "validation")
        self.use(Instructions(train, *common, "training"), self.held_out)
        log.info("the loss counts only replies. To train on one field as running text, set data.text_column.")
        return self.sized_model()

    def loss(self, model: Any, batch: Any, train: bool) -> Sums:
        sums = self.token_loss(model, (batch["inputs"],), batch["targets"], batch["weights"], train)
        return sums | {"tokens": batch["mask"].sum()}

    def sample(self, model: Any, variables: Any) -> str:
        return continuation(self, model, variables, self.held_out.first_prompt, self.tokenizer.eos_id)
