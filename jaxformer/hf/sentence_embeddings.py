"""How a checkpoint of sentence-transformers makes one vector of a text."""

import dataclasses
import json
from pathlib import Path

from jaxformer.errors import InputError
from jaxformer.hf.hub import ModelFiles

# Ours, their name, and their older flag; in the order in which they join several.
_MODES = (
    ("first", "cls", "cls_token"),
    ("max", "max", "max_tokens"),
    ("mean", "mean", "mean_tokens"),
    ("sqrt_mean", "mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("weighted_mean", "weightedmean", "weightedmean_tokens"),
    ("last", "lasttoken", "lasttoken"),
)


@dataclasses.dataclass(frozen=True)
class Pooling:
    """The steps around the model.

    Attributes:
        modes: of `nn.functions.pool`. Their results are joined.
        prompt: put before each text.
        refusal: what of it is not implemented. The model can still be used in other ways.
    """

    modes: tuple[str, ...] = ("mean",)
    normalize: bool = False
    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""
    refusal: str | None = None


def read_pooling(files: ModelFiles) -> Pooling | None:
    """None for a checkpoint without a modules.json."""
    if (path := files.find("modules.json")) is None:
        return None
    try:
        modules = json.loads(path.read_bytes())
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            return Pooling(refusal=f"its modules are {', '.join(kinds)}; only Pooling and Normalize are implemented")
        if not (pooling := files.json(f"{modules[1]['path']}/config.json")):
            return Pooling(refusal=f"it lacks {modules[1]['path']}/config.json")
        text, general = files.json("sentence_bert_config.json"), files.json("config_sentence_transformers.json")
        prompt = general["prompts"][name] if (name := general.get("default_prompt_name")) else ""
        if prompt and not pooling.get("include_prompt", True):
            return Pooling(refusal="include_prompt=False is not implemented")
        length = text.get("max_seq_length") or files.json("tokenizer_config.json").get("model_max_length")
        return Pooling(_modes(pooling), "Normalize" in kinds, length, bool(text.get("do_lower_case")), prompt)
    except (InputError, OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        return Pooling(refusal=f"its files for sentence-transformers cannot be used ({error!r})")


def _modes(options: dict) -> tuple[str, ...]:
    if named := options.get("pooling_mode"):
        ours = {theirs: mode for mode, theirs, _ in _MODES}
        return tuple(ours[name] for name in ([named] if isinstance(named, str) else named))
    return tuple(mode for mode, _, flag in _MODES if options.get(f"pooling_mode_{flag}")) or ("mean",)


def write_pooling(folder: Path, pooling: Pooling, d_model: int) -> None:
    """In the older form, which every release of sentence-transformers reads."""
    kinds = ["Transformer", "Pooling", *["Normalize"] * pooling.normalize]
    flags: dict = {f"pooling_mode_{flag}": mode in pooling.modes for mode, _, flag in _MODES}
    if _modes(flags) != pooling.modes:  # the flags cannot say in which order
        flags = {"pooling_mode": [theirs for mode in pooling.modes for ours, theirs, _ in _MODES if ours == mode]}
    contents = {
        "modules.json": [
            {
                "idx": i,
                "name": str(i),
                "path": f"{i}_{kind}" if i else "",
                "type": f"sentence_transformers.models.{kind}",
            }
            for i, kind in enumerate(kinds)
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": d_model, **flags},
        "sentence_bert_config.json": {"max_seq_length": pooling.max_length, "do_lower_case": pooling.lower_case},
    }
    if pooling.prompt:
        prompts = {"prompts": {"default": pooling.prompt}, "default_prompt_name": "default"}
        contents["config_sentence_transformers.json"] = prompts
    (folder / "1_Pooling").mkdir()
    for name, content in contents.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n")
