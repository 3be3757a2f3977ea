"""Character-level Tiny Shakespeare to a validation loss of 1.90, as soon as a CPU can."""

import jaxformer as jf


def get_config() -> jf.Config:
    return jf.Config(
        # One block, since compiling takes longer than training does.
        model=jf.preset(
            "modern",
            d_model=64,
            num_heads=4,
            num_layers=1,
            max_length=32,
            d_ff=192,
            activation="swiglu",
            attention_scale=0.5,
            position_base=10.0,
        ),
        data=jf.DataConfig(path="tinyshakespeare", tokenizer="char"),
        train=jf.TrainConfig(
            steps=250,
            batch_size=48,
            log_every=50,
            eval_every=250,
            checkpoint_every=250,
            sample_tokens=0,
            precision="float32",
        ),
        optimizer=jf.OptimizerConfig(
            name="muon",
            learning_rate=0.1,
            embedding_rate_scale=3.0,
            head_rate_scale=0.4,
            momentum=0.85,
            beta1=0.8,
            schedule="linear",
            warmup=0.0,
            decay=0.8,
            final_rate_scale=0.0,
            weight_decay=0.0,
        ),
    )
