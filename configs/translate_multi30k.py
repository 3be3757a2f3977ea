"""English to German on Multi30k."""

import jaxformer as jf


def get_config() -> jf.Config:
    return jf.Config(
        task="translation",
        model=jf.preset(
            "modern",
            d_model=160,
            num_heads=4,
            num_layers=3,
            num_decoder_layers=2,
            d_ff=480,
            max_length=64,
            positions="sinusoidal+rotary",
            tie_embeddings=True,
            scale_embeddings=True,
            dropout=0.2,
        ),
        data=jf.DataConfig(path="multi30k", tokenizer="bpe", bpe_vocab_size=5000, length_buckets=6),
        train=jf.TrainConfig(
            steps=3200, batch_size=128, label_smoothing=0.1, log_every=100, eval_every=400, checkpoint_every=400
        ),
        optimizer=jf.OptimizerConfig(
            name="muon",
            learning_rate=0.012,
            embedding_rate_scale=0.5,
            schedule="linear",
            warmup=0.02,
            decay=0.7,
            final_rate_scale=0.0,
        ),
    )
