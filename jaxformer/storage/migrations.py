"""A config that an earlier release stored, as today's."""

from typing import Any

from jaxformer.config import Config

# The fields that each release brought. In a file from before it, a field of such a name is a researcher's own.
_SINCE_E60F814 = {
    "model": (
        "attention_output_bias balance_weight classifier_transform experts_per_token first_norm global_every "
        "global_first mup_base_width normalize_gates num_experts parallel_residual pooler_activation rotary_fraction "
        "siamese transform_bias window window_from window_position_base"
    ),
    "data": "chat_template mixture order packing pair_column",
    "train": (
        "epochs keep_every metric_examples metrics preference_beta teacher teacher_temperature teacher_weight tokens "
        "tracker"
    ),
    "optimizer": "momentum_warmup",
}
_SINCE_THEN = {
    "model": "classifier_dropout",
    "data": "chat_template_kwargs copies labels skip split truncate",
    "train": "check eval_windows",
}


def upgraded_config(stored: dict[str, Any], own_fields: list[str]) -> dict[str, Any]:
    """A researcher's field that has the name of one of ours gets `own_` before that.

    `stored` has the groups of a run's config, or only an export's model. `own_fields` are those that its run listed.
    """
    model, groups = stored["model"], {name: x for name, x in stored.items() if name in _SINCE_E60F814}
    is_first = "classifier_transform" not in model
    is_second = "own_switches" in model and "copies" not in stored.get("data", ())
    theirs = {*own_fields, *(f"model.{name}" for name in model.get("own_switches", "").split(","))}
    for fields in [_SINCE_E60F814] * is_first + [_SINCE_THEN] * (is_first or is_second):
        theirs |= {f"{group}.{name}" for group, names in fields.items() for name in names.split()}

    def renamed(group: str, name: str) -> str:
        ours = getattr(Config(), group)
        hides_a_property = hasattr(ours, name) and name not in ours.__dataclass_fields__
        return f"own_{name}" if f"{group}.{name}" in theirs or hides_a_property else name

    for group, values in groups.items():
        groups[group] = {renamed(group, name): value for name, value in values.items() if name != "own_switches"}
    if "data" in groups:
        groups["data"].setdefault("order", "random")  # the only one there was
    return stored | groups
