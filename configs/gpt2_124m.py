"""GPT-2 small (124,439,808 parameters) by llm.c's recipe, on FineWeb's sample of 10 billion tokens. For accelerators.

The data is a download of 21 GB, already tokenised. As in llm.c on eight GPUs, validation scores the first 10,485,760
tokens of the first shard, so `valid_loss` compares with its published 3.29.
"""

import jaxformer as jf

STEPS = 18_865  # of 512 x 1,024 tokens


def get_config() -> jf.Config:
    return jf.Config(
        model=jf.preset("gpt2"),
        data=jf.DataConfig(path="hf://datasets/kjj0/fineweb10B-gpt2/fineweb_*.bin", tokenizer="gpt2"),
        train=jf.TrainConfig(steps=STEPS, batch_size=512, log_every=10, eval_tokens=10_485_760, eval_windows="first"),
        optimizer=jf.OptimizerConfig(learning_rate=6e-4, warmup=700 / STEPS, final_rate_scale=0.0),
    )
