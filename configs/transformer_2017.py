"""The base model and recipe of Vaswani et al. (2017), for accelerators. Point data.path at a corpus of WMT's size.

On WMT 2014's 4.5 million English-German pairs, the epochs come to the paper's 100,000 steps.
"""

import jaxformer as jf


def get_config() -> jf.Config:
    return jf.Config(
        task="translation",
        model=jf.preset("transformer_2017"),
        data=jf.DataConfig(path="multi30k", tokenizer="bpe", bpe_vocab_size=37_000, length_buckets=8),
        train=jf.TrainConfig(epochs=22.7, batch_size=1024, label_smoothing=0.1),
        optimizer=jf.OptimizerConfig(
            learning_rate=(512 * 4000) ** -0.5,
            schedule="inverse_sqrt",
            warmup=0.04,  # 4,000 of those steps
            beta2=0.98,
            epsilon=1e-9,
            weight_decay=0.0,
            clip_norm=None,
        ),
    )
