"""Sentiment of film reviews (SST-2), with an encoder trained from scratch."""

import jaxformer as jf


def get_config() -> jf.Config:
    return jf.Config(
        task="classification",
        model=jf.ModelConfig(
            d_model=64,
            num_heads=4,
            num_layers=1,
            max_length=96,
            positions="rotary",
            norm_epsilon=1e-2,  # large, so that the norm does not blow a rare word's small, random vector up
            dropout=0.3,
            embedding_dropout=0.5,
        ),
        data=jf.DataConfig(path="sst2", tokenizer="bpe", bpe_vocab_size=32_000, length_buckets=3),  # whole words
        train=jf.TrainConfig(
            steps=1200, batch_size=128, label_smoothing=0.1, log_every=100, eval_every=400, checkpoint_every=400
        ),
        optimizer=jf.OptimizerConfig(learning_rate=2e-3, schedule="linear", final_rate_scale=0.0),
    )
