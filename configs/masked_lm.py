"""BERT's masked-token objective on Tiny Shakespeare. `init_from` can carry the encoder into a classifier."""

import jaxformer as jf


def get_config() -> jf.Config:
    return jf.Config(
        task="masked_lm",
        model=jf.preset("modern", d_model=128, num_heads=4, num_layers=3, max_length=64),
        data=jf.DataConfig(path="tinyshakespeare", tokenizer="bpe", bpe_vocab_size=2048),
        train=jf.TrainConfig(steps=1500, batch_size=32, log_every=100, eval_every=500, checkpoint_every=500),
        optimizer=jf.OptimizerConfig(
            name="muon",
            learning_rate=0.015,
            embedding_rate_scale=5.0,
            head_rate_scale=0.3,
            schedule="linear",
            warmup=0.02,
            decay=0.6,
            final_rate_scale=0.0,
            weight_decay=0.0,
        ),
    )
