"""gpt_small with a mixture of experts: each token takes 2 of 16, together as wide as the dense feed-forward."""

import dataclasses

import jaxformer as jf


def get_config() -> jf.Config:
    dense = jf.load_config("gpt_small")
    model = dataclasses.replace(dense.model, num_experts=16, experts_per_token=2, d_ff=dense.model.hidden_size // 2)
    # Muon's work grows with all the experts, so the steps are fewer and larger.
    train = dataclasses.replace(dense.train, steps=440, batch_size=32)
    return dataclasses.replace(dense, model=model, train=train)
