"""A model small enough to print, done in seconds."""

import jaxformer as jf


def get_config() -> jf.Config:
    return jf.Config(
        model=jf.ModelConfig(d_model=4, num_heads=2, num_layers=1, max_length=8),
        data=jf.DataConfig(path="python_stdlib", tokenizer="byte"),
        train=jf.TrainConfig(steps=50, batch_size=2, log_every=10, eval_every=25, eval_tokens=512, sample_tokens=32),
        optimizer=jf.OptimizerConfig(learning_rate=0.02),
    )
