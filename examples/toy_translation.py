"""An encoder-decoder small enough to follow by hand: print every matrix, then learn "hello world" -> "hola mundo"."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxformer as jf

WORDS = ["<start>", "<end>", "hello", "world", "hola", "mundo", "how", "are", "you", "?"]


def ids(text: str) -> jax.Array:
    return jnp.array([WORDS.index(word) for word in text.split()])


model = jf.EncoderDecoder(jf.preset("toy_encoder_decoder", start_id=WORDS.index("<start>")))
source, decoder_input, wanted = ids("hello world"), ids("<start> hola mundo"), ids("hola mundo <end>")
variables = jax.jit(model.init)(jax.random.key(0), source, decoder_input)

logits, activations = jax.jit(lambda v: jf.capture(model, v, source, decoder_input, names=["*"]))(variables)
np.set_printoptions(precision=3, suppress=True)
for name, matrix in [*activations.items(), ("logits", logits), ("probabilities", jf.nn.softmax(logits))]:
    print(f"{name} {list(matrix.shape)}\n{matrix}\n")

STEPS = 600
optimizer = optax.chain(
    optax.clip_by_global_norm(1.0), optax.adam(optax.warmup_cosine_decay_schedule(0, 5e-3, 100, STEPS))
)


def loss(variables: dict) -> jax.Array:
    return jf.nn.cross_entropy(model.apply(variables, source, decoder_input), wanted).mean()


@jax.jit
def step(variables: dict, state: optax.OptState) -> tuple[dict, optax.OptState, jax.Array]:
    value, gradients = jax.value_and_grad(loss)(variables)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(variables, updates), state, value


state = optimizer.init(variables)
for number in range(1, STEPS + 1):
    variables, state, value = step(variables, state)
    if number % 100 == 0:
        print(f"step {number}: loss {value:.4f}")

output = jf.decoding.stream(model, variables, source, max_new_tokens=7, temperature=0.0, eos_id=WORDS.index("<end>"))
print("hello world ->", *(WORDS[index] for index in output))
