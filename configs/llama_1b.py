"""A Llama-shaped model of a billion parameters, sharded over 8 or more accelerators. It has never been trained.

The sizes are TinyLlama's (Zhang et al., 2024), with GPT-2's vocabulary. A step is 256 x 2,048 tokens. The run is one
pass over 19.9 billion tokens of FineWeb: the first 200 shards of its larger sample, a download of 40 GB.
"""

import jaxformer as jf

SHARDS = "hf://datasets/kjj0/fineweb100B-gpt2/fineweb_*_000[01]??.bin"


def get_config() -> jf.Config:
    sizes = {"d_model": 2048, "num_layers": 22, "num_heads": 32, "num_kv_heads": 4, "d_ff": 5632}
    return jf.Config(
        model=jf.preset("llama", **sizes, vocab_size=50_304, max_length=2048, tie_embeddings=True),
        data=jf.DataConfig(path=SHARDS, tokenizer="gpt2"),
        train=jf.TrainConfig(steps=37_900, batch_size=256, parallel="fsdp", remat=True, scan_layers=True, log_every=10),
        optimizer=jf.OptimizerConfig(learning_rate=4e-4),
    )
