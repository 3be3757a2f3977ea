"""Character-level Tiny Shakespeare to nanoGPT's best validation loss, 1.47, in 15 minutes on two CPU cores."""

import jaxformer as jf


def get_config() -> jf.Config:
    return jf.Config(
        model=jf.preset(
            "modern",
            d_model=160,
            num_heads=4,
            num_layers=4,
            max_length=256,
            # Dropout and weight decay, since this is five passes over one megabyte.
            residual_dropout=0.05,
            embedding_dropout=0.05,
        ),
        data=jf.DataConfig(path="tinyshakespeare", tokenizer="char"),
        train=jf.TrainConfig(steps=1200, batch_size=16, log_every=100, eval_every=600, checkpoint_every=600),
        optimizer=jf.OptimizerConfig(
            name="muon",
            learning_rate=0.025,
            embedding_rate_scale=4.0,
            head_rate_scale=0.3,
            schedule="linear",
            warmup=0.0,
            decay=0.8,
            final_rate_scale=0.0,
            weight_decay=0.1,
            decay_embeddings=False,
        ),
    )
