"""GPT-2 small, adapted to Tiny Shakespeare with LoRA."""

import jaxformer as jf


def get_config() -> jf.Config:
    return jf.Config(
        init_from="openai-community/gpt2",
        data=jf.DataConfig(
            path="tinyshakespeare",
        ),
        train=jf.TrainConfig(
            steps=120, batch_size=2, lora_rank=8, log_every=10, eval_every=60, eval_tokens=8192, sample_tokens=100
        ),
        optimizer=jf.OptimizerConfig(learning_rate=1e-3, weight_decay=0.0),
    )
