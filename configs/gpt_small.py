"""A small GPT on the source of Python's own standard library. It needs no download, and minutes on a laptop.

This is not GPT-2 small, which is gpt2_124m.py.
"""

import jaxformer as jf


def get_config() -> jf.Config:
    return jf.Config(
        model=jf.preset("portable", d_model=160, num_heads=4, num_layers=2, d_ff=448, max_length=128),
        data=jf.DataConfig(path="python_stdlib", tokenizer="bpe", bpe_vocab_size=4096),
        train=jf.TrainConfig(steps=660, batch_size=16, eval_every=220, checkpoint_every=220, eval_tokens=65_536),
        optimizer=jf.OptimizerConfig(
            name="muon",
            learning_rate=0.02,
            embedding_rate_scale=5.0,
            head_rate_scale=0.3,
            vector_rate_scale=0.5,
            momentum=0.85,
            schedule="linear",
            warmup=0.0,
            decay=0.6,
            final_rate_scale=0.0,
            weight_decay=0.05,
        ),
    )
