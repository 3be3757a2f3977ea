"""Remake the README's pictures: `python docs/images/make.py [RUN]`.

It downloads GPT-2, and trains `shakespeare_char` into RUN unless that run has finished.
"""

import dataclasses
import sys
from pathlib import Path

import jax
import numpy as np

import jaxformer as jf

HERE = Path(__file__).parent
TEXT, HEAD = "Mr and Mrs Dursley, said Mr and Mrs Dursley", (5, 5)
SIZE = 3.6  # inches high

model, variables, tokenizer = jf.load("openai-community/gpt2")
ids = np.array([tokenizer.eos_id, *tokenizer.encode(TEXT)])
name = f"block_{HEAD[0]}/attention/weights"
weights = jax.jit(lambda variables: jf.capture(model, variables, ids, names=[name])[1][name])(variables)
labels = ["<start>", *(tokenizer.decode([token]) for token in ids[1:])]
figure = jf.plots.attention(weights[HEAD[1]], labels, title="GPT-2, layer {}, head {}".format(*HEAD))
figure.set_size_inches(1.25 * SIZE, SIZE)
figure.savefig(HERE / "attention.png", dpi=130)

run, config = sys.argv[1] if len(sys.argv) > 1 else "runs/shakespeare_char", jf.load_config("shakespeare_char")
jf.train(dataclasses.replace(config, train=dataclasses.replace(config.train, log_every=10, eval_every=100)), run)
figure = jf.plots.losses(run, title="configs/shakespeare_char.py")
figure.set_size_inches(1.25 * SIZE, SIZE)
figure.set_layout_engine("constrained", w_pad=0.2)  # it stands beside the other
figure.savefig(HERE / "losses.png", dpi=130)
