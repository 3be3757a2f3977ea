"""GPT-2 small (124,439,808 parameters) with the usual AdamW recipe for it, for accelerators.

A step is 512 x 1,024 tokens, and the run 10 billion. Point data.path at a corpus of that size: Tiny Shakespeare only
lets the config start. The micro-batch is batch_size / accumulation / devices; lower accumulation if memory allows.
"""

import jaxformer as jf


def get_config() -> jf.Config:
    return jf.Config(
        model=jf.preset("gpt2"),
        data=jf.DataConfig(path="tinyshakespeare", tokenizer="gpt2", order="epochs"),
        train=jf.TrainConfig(steps=19_000, batch_size=512, accumulation=32, log_every=10),
        optimizer=jf.OptimizerConfig(learning_rate=6e-4, warmup=0.0375),
    )
