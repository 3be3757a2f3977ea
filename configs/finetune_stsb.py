"""MiniLM-L6, fine-tuned on STS-B so that the cosine of two sentences' embeddings says how alike they are.

Its texts may not be passed on, so give your own copy: --config.data.path=stsb-en-train.csv
"""

import jaxformer as jf


def get_config() -> jf.Config:
    return jf.Config(
        task="regression",
        init_from="sentence-transformers/all-MiniLM-L6-v2",
        model=jf.ModelConfig(siamese=True, dropout=0.1, hidden_dropout=0.0, attention_dropout=0.0),
        data=jf.DataConfig(path="stsb/stsb-en-train.csv", length_buckets=3),
        train=jf.TrainConfig(steps=324, batch_size=32, freeze="tokens", log_every=54, eval_every=324),
        optimizer=jf.OptimizerConfig(
            learning_rate=5e-5, schedule="linear", warmup=0.1, final_rate_scale=0.0, beta2=0.999, weight_decay=0.01
        ),
    )
