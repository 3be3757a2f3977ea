"""Sentiment of film reviews (SST-2), with an encoder trained from scratch."""

import jaxformer as jf


def get_config() -> jf.Config:
    return jf.Config(
        task="classification",
        model=jf.ModelConfig(d_model=64, num_heads=4, num_layers=2, max_length=96, positions="rotary", dropout=0.3),
        data=jf.DataConfig(path="sst2", tokenizer="bpe", bpe_vocab_size=16_384, length_buckets=4),
        train=jf.TrainConfig(
            steps=1500, batch_size=128, label_smoothing=0.1, log_every=100, eval_every=500, checkpoint_every=500
        ),
        optimizer=jf.OptimizerConfig(learning_rate=1e-3, schedule="linear", final_rate_scale=0.0),
    )
