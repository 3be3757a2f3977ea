"""Character-level Tiny Shakespeare to a validation loss of 1.90, as soon as a CPU can."""

import jaxformer as jf


def get_config() -> jf.Config:
    return jf.Config(
        model=jf.preset("modern", d_model=64, num_heads=2, num_layers=2, max_length=32),
        data=jf.DataConfig(path="tinyshakespeare", tokenizer="char"),
        train=jf.TrainConfig(steps=235, batch_size=48, log_every=50, sample_tokens=0, precision="float32"),
        optimizer=jf.OptimizerConfig(
            name="muon",
            learning_rate=0.08,
            embedding_rate_scale=1.0,
            head_rate_scale=0.15,
            momentum=0.85,
            beta1=0.8,
            schedule="linear",
            warmup=0.0,
            decay=0.6,
            final_rate_scale=0.0,
            weight_decay=0.0,
        ),
    )
