"""The real lm-evaluation-harness on local task files, against its own Transformers back end."""

import json
import random
from unittest import mock

import jax
import numpy as np
import pytest

import jaxformer as jf
from jaxformer.evaluation import likelihood
from tests.decoding.test_rules import exported
from tests.evaluation.test_likelihood import write
from tests.support import changed, tiny_config

pytestmark = pytest.mark.parity
GPT2, PYTHIA = "openai-community/gpt2", "EleutherAI/pythia-70m"
WORDS = ["one", "two three", "three four", "four", "two"]
CHOICES = {"doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"}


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
    found = jf.log_likelihood(*sides[0], *zip(*pairs, strict=True), window=32, truncate=True)
    assert found == pytest.approx([nats for nats, _ in wanted], abs=1e-3)


@pytest.fixture
def task_file(tmp_path, monkeypatch):
    """Writes a task of the harness that reads the given rows from a local file."""
    import datasets.config

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)  # it would tell a server
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    def make(name, rows, **fields):
        files = {"test": str(write(tmp_path / f"{name}.jsonl", rows))}
        data = {"dataset_path": "json", "dataset_kwargs": {"data_files": files, "cache_dir": str(tmp_path / "cache")}}
        (path := tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, "test_split": "test"} | data | fields))
        return path

    return make


def test_the_harness_gives_the_same_answers_to_all_three_kinds_of_request(sides, task_file, tmp_path):
    import lm_eval
    from lm_eval.tasks import TaskManager

    rng, words = (
        random.Random(0),
        ["the", "cat", "sat", "on", "a", "warm", "mat", "while", "it", "rained", "in", "Paris"],
    )
    rows = [
        {"query": " ".join(words[: 2 + n]), "choices": rng.sample(words, 3), "gold": n % 3, "text": " ".join(words * n)}
        for n in range(1, 8)
    ]
    kinds = {
        "multiple_choice": CHOICES,
        "loglikelihood": {"doc_to_text": "query", "doc_to_target": "{{' ' + choices[0]}}"},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "text"},
        "generate_until": {
            "doc_to_text": "text",
            "doc_to_target": "query",
            "generation_kwargs": {"until": [" warm", "."], "max_gen_toks": 8, "do_sample": False},
        },
    }
    for kind, fields in kinds.items():
        task_file(kind, rows, output_type=kind, **fields)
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
    own = jf.evaluate(*sides[0], "multiple_choice", tmp_path / "multiple_choice.jsonl")
    scores = theirs["results"]["multiple_choice"]
    assert (own["value"], own["normalised"]) == (scores["acc,none"], scores["acc_norm,none"])


@pytest.mark.slow
def test_a_task_of_the_harness_is_a_metric_of_eval_of_a_run_and_of_a_sweep(
    cli, files, task_file, tmp_path, monkeypatch
):
    import lm_eval
    from lm_eval.tasks import TaskManager

    rows = [{"query": word, "choices": ["two", "one", "three four"], "gold": n % 3} for n, word in enumerate(WORDS * 2)]
    texts = [{"text": "one two three four five.\n" * 8}]
    task = task_file("rolling", texts, output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="text")
    metric, config = f"harness/{task}:bits_per_byte", tiny_config("lm", files, train__steps=40, train__eval_every=20)
    config = changed(config, train__metrics=metric.replace("/", "=", 1))
    arms = {"still": {"optimizer.learning_rate": 0.0}, "learns": {}}
    swept = jf.sweep(config, tmp_path / "sweep", arms, seeds=2, metric=metric, higher_is_better=False)
    assert swept["arms"][1]["difference"] < 0
    result = jf.train(config, run := tmp_path / "sweep" / "learns" / "seed-0")
    assert [line["step"] for line in result.history if metric in line] == [20, 40]
    assert "Harness" in (run / "report.html").read_text()

    shots = task_file(
        "shots", rows, output_type="loglikelihood", num_fewshot=1, doc_to_text="query", doc_to_target="query"
    )
    model, manager = jf.harness_model(*jf.load(run)), TaskManager(include_path=str(tmp_path), include_defaults=False)
    whole = lm_eval.simple_evaluate(model, tasks=["rolling", "shots"], task_manager=manager, bootstrap_iters=0)
    wanted = whole["results"]
    assert result.metrics[metric] == pytest.approx(wanted["rolling"]["bits_per_byte,none"], rel=1e-5)
    found = json.loads(cli("eval", run, "--metric=harness", f"--data={shots}", "--json")[1])
    assert (found["score"], found["examples"]) == ("perplexity", len(rows))
    assert found["value"] == pytest.approx(wanted["shots"]["perplexity,none"], rel=1e-5)

    loaded, state = jf.load(run), random.getstate()
    assert jf.evaluate(*loaded, "harness", shots, limit=3)["examples"] == 3 and random.getstate() == state

    group = {"group": "both", "task": ["rolling", "shots"]}
    averaged = {"group": "mean", "task": ["shots"], "aggregate_metric_list": [{"metric": "acc"}]}
    for each in group, averaged:
        (tmp_path / f"{each['group']}.yaml").write_text(json.dumps(each))
    named = TaskManager(include_path=str(tmp_path), include_defaults=False)
    monkeypatch.setattr("jaxformer.evaluation.harness_tasks._bundled_tasks", lambda: named)
    assert jf.evaluate(*loaded, "harness", "mean")["value"] == pytest.approx(wanted["shots"]["acc,none"])
    broken = task_file("broken", rows, doc_to_text="{{absent}}", doc_to_target="query")
    for data, cause in (
        (f"{task}:bits", "has no score bits"),
        (broken, "cannot run .*'absent' is undefined"),
        ("shot", "neither a file nor a task"),
        ("both", "no score of its own; give one of its tasks: .*rolling, .*shots"),
    ):
        with pytest.raises(jf.InputError, match=cause):
            jf.evaluate(*loaded, "harness", data)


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


def test_chats_rules_and_special_stop_texts_are_as_in_the_harnesss_own_back_end(tmp_path):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    folder = exported(tmp_path, eos_token_id=2, repetition_penalty=3.0, suppress_tokens=[0, 1])
    ours, theirs = jf.harness_model(*jf.load(folder)), HFLM(str(folder), device="cpu", dtype="float32")
    turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Answer:"}]
    for arguments in (turns[:1], True), (turns, False):
        assert ours.apply_chat_template(*arguments) == theirs.apply_chat_template(*arguments)
    asked = Instance(
        "generate_until", {}, (ours.apply_chat_template(turns[:1]), {"until": ["??"], "max_gen_toks": 20}), 0
    )
    assert ours.generate_until([asked]) == theirs.generate_until([asked]) != [""]
    with mock.patch("jaxformer.decoding.generate", wraps=jf.generate) as generate:
        ours.generate_until([Instance("generate_until", {}, ("a", {"until": ["<|end|>"], "max_gen_toks": 20}), 0)])
    assert generate.call_args.kwargs["eos_id"] == [2, 3]


def test_chat_puts_a_tasks_prompts_through_the_template(cli, task_file, tmp_path):
    task = task_file(
        "asked", [{"query": "a", "choices": ["x", "yy"], "gold": 0}], output_type="multiple_choice", **CHOICES
    )
    with mock.patch.object(likelihood, "encode_pairs", wraps=likelihood.encode_pairs) as encode:
        assert cli("eval", exported(tmp_path), "--metric=harness", f"--data={task}", "--chat")[0] == 0
    assert set(encode.call_args.args[1]) == {"<s>user:a</s>assistant:"}
