"""Tiny Shakespeare with GPT-2's tokenizer, and its architecture at a small size."""

import jaxformer as jf


def get_config() -> jf.Config:
    return jf.Config(
        model=jf.preset("gpt2", vocab_size=None, d_model=128, num_heads=4, num_layers=4, max_length=128, dropout=0.1),
        data=jf.DataConfig(path="tinyshakespeare", tokenizer="gpt2"),
        train=jf.TrainConfig(steps=600, batch_size=8, eval_every=200, checkpoint_every=200),
        optimizer=jf.OptimizerConfig(learning_rate=2e-3),
    )
