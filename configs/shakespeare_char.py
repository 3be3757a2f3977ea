"""Character-level Tiny Shakespeare."""

import jaxformer as jf


def get_config() -> jf.Config:
    return jf.Config(
        model=jf.preset("modern", d_model=128, num_heads=4, num_layers=3, max_length=64),
        data=jf.DataConfig(path="tinyshakespeare", tokenizer="char"),
        train=jf.TrainConfig(steps=1100, batch_size=24, log_every=50, eval_every=550, checkpoint_every=550),
        optimizer=jf.OptimizerConfig(
            name="muon",
            learning_rate=0.025,
            embedding_rate_scale=4.0,
            head_rate_scale=0.3,
            schedule="linear",
            warmup=0.0,
            decay=0.6,
            final_rate_scale=0.0,
            weight_decay=0.0,
        ),
    )
