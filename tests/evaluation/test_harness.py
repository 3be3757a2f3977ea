"""The real lm-evaluation-harness on local task files, against its own Transformers back end."""

import json
import random

import jax
import numpy as np
import pytest

import jaxformer as jf
from tests.evaluation.test_likelihood import write

pytestmark = pytest.mark.parity
GPT2, PYTHIA = "openai-community/gpt2", "EleutherAI/pythia-70m"


@pytest.fixture(scope="module")
def sides():
    """Both see 32 tokens, so that short texts overflow. Pythia's logits are too large for float32 to give 1e-3."""
    from lm_eval.models.huggingface import HFLM

    theirs = HFLM(GPT2, device="cpu", dtype="float32", max_length=32, batch_size=4, logits_cache=False)
    return jf.load(GPT2), theirs


def test_log_likelihood_equals_the_harnesss_at_the_edges(sides):
    from lm_eval.api.instance import Instance

    pairs = [
        ("The capital of France is", " Paris."),
        ("", "A text without any context"),
        ("", "<|endoftext|>that spells its start"),
        ("A context that ends in spaces  ", "and goes on"),
        ("A token spans the bound", "ary between the two"),
        ("far too long, " * 30, " is it not?"),
        ("Grüße aus", " 東京 🙂"),
        ("one<|endoftext|>two\n", "three"),
    ]
    wanted = sides[1].loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    found = jf.log_likelihood(*sides[0], *zip(*pairs, strict=True), window=32)
    assert found == pytest.approx([nats for nats, _ in wanted], abs=1e-3)


def test_the_harness_gives_the_same_answers_to_all_three_kinds_of_request(sides, tmp_path, monkeypatch):
    import datasets.config
    import lm_eval
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)  # it would tell a server
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    rng, words = (
        random.Random(0),
        ["the", "cat", "sat", "on", "a", "warm", "mat", "while", "it", "rained", "in", "Paris"],
    )
    rows = [
        {"query": " ".join(words[: 2 + n]), "choices": rng.sample(words, 3), "gold": n % 3, "text": " ".join(words * n)}
        for n in range(1, 8)
    ]
    data = {"data_files": {"test": str(write(tmp_path / "rows.jsonl", rows))}, "cache_dir": str(tmp_path / "cache")}
    kinds = {
        "multiple_choice": {"doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"},
        "loglikelihood": {"doc_to_text": "query", "doc_to_target": "{{' ' + choices[0]}}"},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "text"},
        "generate_until": {
            "doc_to_text": "text",
            "doc_to_target": "query",
            "generation_kwargs": {"until": [" warm", "."], "max_gen_toks": 8, "do_sample": False},
        },
    }
    for kind, fields in kinds.items():
        task = {"task": kind, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "output_type": kind}
        (tmp_path / f"{kind}.yaml").write_text(json.dumps(task | fields))
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    ours, theirs = (
        lm_eval.simple_evaluate(model, tasks=list(kinds), task_manager=manager, bootstrap_iters=0, log_samples=True)
        for model in (jf.harness_model(*sides[0], window=32), sides[1])
    )
    for kind in kinds:
        found, wanted = ([sample["filtered_resps"] for sample in side["samples"][kind]] for side in (ours, theirs))
        if kind == "generate_until":
            assert found == wanted and len({text for (text,) in found}) > 1
        else:
            np.testing.assert_allclose(np.array(found, float), np.array(wanted, float), atol=1e-3, rtol=1e-5)
    own = jf.evaluate(*sides[0], "multiple_choice", tmp_path / "rows.jsonl")
    scores = theirs["results"]["multiple_choice"]
    assert (own["value"], own["normalised"]) == (scores["acc,none"], scores["acc_norm,none"])


class Float16Logits(jf.GPT):
    """Pythia is stored in float16. Its logits are near 1,000, where float16 leaves many ties."""

    def logits(self, hidden):
        return jax.lax.reduce_precision(super().logits(jax.lax.reduce_precision(hidden, 5, 10)), 5, 10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric", "name", "model", "published"),
    [
        ("multiple_choice", "piqa", None, 0.595),
        ("multiple_choice", "arc_easy", None, 0.374),
        ("lambada", "lambada/lambada_test.jsonl", Float16Logits, 0.185),
    ],
)
def test_pythias_published_scores(public, metric, name, model, published):
    public(name)
    found = jf.evaluate(*jf.load(PYTHIA, model=model), metric, name)
    assert abs(found["value"] - published) < 2 * found["stderr"]
