import json
import random

import pytest

import jaxformer as jf
from tests.support import random_tokens, random_variables


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The Transformers folder of a tiny random Llama on bytes."""
    model = jf.GPT(jf.preset("llama", vocab_size=257, d_model=16, num_heads=2, num_layers=1, d_ff=32, max_length=96))
    folder = tmp_path_factory.mktemp("base") / "model"
    jf.export(model, random_variables(model, random_tokens(1)), jf.load_tokenizer("byte"), folder)
    return folder


@pytest.fixture(scope="session")
def config(base, tmp_path_factory):
    rng, path = random.Random(0), tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    words = ["".join(rng.choices("abc", k=rng.randint(1, 4))) for _ in range(40)]
    pairs = ({"prompt": f"{w}:", "chosen": f"{w} please", "rejected": f"{w}!", "about": {"word": w}} for w in words)
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return jf.Config(
        task="preference",
        init_from=base,
        model=jf.ModelConfig(max_length=24),
        data=jf.DataConfig(path=path, length_buckets=1),
        train=jf.TrainConfig(steps=8, batch_size=8, precision="float32", log_every=1, eval_every=4, sample_tokens=0),
        optimizer=jf.OptimizerConfig(learning_rate=0.01),
    )
