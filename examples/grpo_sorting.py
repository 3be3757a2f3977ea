"""GRPO on a checkable task: sorting five digits.

A small GPT first imitates careless answers, of which three in ten are right. GRPO then sees only whether each of its
own answers is. No held-out prompt is in either stage's training data.
"""

import dataclasses
import json
import random
from pathlib import Path
from typing import Any

import jaxformer as jf

FOLDER = Path("runs/grpo_sorting")


def exact_match(prompt: str, completion: str, record: dict[str, Any]) -> float:
    return float(completion == record["answer"])


def write_records(name: str, numbers: list[int], rng: random.Random) -> str:
    with (path := FOLDER / name).open("w") as file:
        for digits in (f"{number:05}" for number in numbers):
            answer = "".join(sorted(digits))
            (careless,) = rng.choices([answer, answer[::-1], digits], weights=[3, 4, 3])
            print(json.dumps({"prompt": f"{digits}=", "completion": careless, "answer": answer}), file=file)
    return str(path)


FOLDER.mkdir(parents=True, exist_ok=True)
rng = random.Random(0)
numbers = rng.sample(range(100_000), 20_500)
paths = {
    "path": write_records("train.jsonl", numbers[500:], rng),
    "valid_path": write_records("held_out.jsonl", numbers[:500], rng),
}
imitation = jf.Config(
    model=jf.preset("portable", d_model=64, num_heads=4, num_layers=2, max_length=16),
    data=jf.DataConfig(**paths, tokenizer="char"),
    train=jf.TrainConfig(steps=1000, batch_size=64, precision="float32", log_every=100, eval_every=1000),
    optimizer=jf.OptimizerConfig(learning_rate=3e-3),
)
jf.train(imitation, FOLDER / "imitation")

reinforcement = dataclasses.replace(
    imitation,
    init_from=str(FOLDER / "imitation"),
    train=dataclasses.replace(imitation.train, steps=200, log_every=20, eval_every=50),
    optimizer=jf.OptimizerConfig(learning_rate=2e-4, weight_decay=0.0),
)
result = jf.train(reinforcement, FOLDER / "grpo", task=jf.GRPO(exact_match, max_new_tokens=6))
before, after = result.history[0]["valid_reward"], result.metrics["valid_reward"]
print(f"exact match on 500 held-out prompts: {before:.1%} before GRPO, {after:.1%} after")
