"""MiniLM-L6, fine-tuned for sentiment on SST-2."""

import jaxformer as jf


def get_config() -> jf.Config:
    return jf.Config(
        task="classification",
        init_from="sentence-transformers/all-MiniLM-L6-v2",
        model=jf.ModelConfig(dropout=0.1, hidden_dropout=0.0),
        data=jf.DataConfig(path="sst2", length_buckets=5),
        train=jf.TrainConfig(
            steps=950, batch_size=64, freeze="tokens", log_every=100, eval_every=950, checkpoint_every=475
        ),
        optimizer=jf.OptimizerConfig(
            learning_rate=1e-4, schedule="linear", warmup=0.1, final_rate_scale=0.0, beta2=0.999, weight_decay=0.01
        ),
    )
