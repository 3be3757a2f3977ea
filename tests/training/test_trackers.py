"""The real clients of Weights & Biases and MLflow, offline and on local files; and a client that fails or hangs."""

import json
import threading

import pytest

import jaxformer as jf
from jaxformer.training import refusals, trackers
from tests.support import changed, tiny_config


@pytest.fixture
def config(files, monkeypatch, tmp_path):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    places = {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in (offline | places | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    sources = f"{files / 'text.txt'}=1,{files / 'target.txt'}=1"
    return tiny_config("lm", files, train__steps=4, train__log_every=2, data__mixture=sources)


def train_twice(config, tracker, messages):
    for steps in 4, 6:
        result = jf.train(changed(config, train__tracker=tracker, train__steps=steps), "run")
    assert not [line for line in messages if line.startswith(tracker)]
    return {line["step"]: line["train_loss"] for line in result.history if "train_loss" in line}


@pytest.mark.parity
def test_mlflow_gets_one_run_across_a_resume(config, messages):
    import mlflow

    wanted, client = train_twice(config, "mlflow", messages), mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("jaxformer").experiment_id])
    assert {x.step: x.value for x in client.get_metric_history(run.info.run_id, "train_loss")} == wanted
    assert run.info.status == "FINISHED" and run.data.params["model.d_model"] == "32" and len(wanted) == 3
    assert sum(name.startswith("valid_loss") for name in run.data.metrics) == 3


@pytest.mark.parity
def test_wandb_gets_one_id_across_a_resume(config, messages, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    wanted, found = train_twice(config, "wandb", messages), {}
    logs = list(tmp_path.glob("run/wandb/offline-run-*/run-*.wandb"))
    assert {path.name for path in logs} == {
        f"run-{json.loads((tmp_path / 'run/trackers.json').read_text())['wandb']}.wandb"
    }
    for content in (path.read_bytes() for path in logs):
        place = 7  # LevelDB's log: after a header, each record has a checksum, its length and its kind
        while place + 7 <= len(content):
            end = place + 7 + int.from_bytes(content[place + 4 : place + 6], "little")
            items = Record.FromString(content[place + 7 : end]).history.item if content[place + 6] == 1 else []
            line, place = {"".join(x.nested_key) or x.key: json.loads(x.value_json) for x in items}, end
            found |= {line["step"]: line["train_loss"]} if "train_loss" in line else {}
    assert found == wanted


@pytest.mark.parity
def test_a_store_that_cannot_be_opened_does_not_stop_training(config, messages, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nothing://here")
    assert jf.train(changed(config, train__tracker="mlflow"), "run").metrics["step"] == 4
    assert sum(line.startswith("mlflow failed, and training goes on") for line in messages) == 1


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_a_client_that_fails_or_hangs_does_not_stop_training(config, messages, monkeypatch, fault):
    sent, tries, released = [], [], threading.Event()

    class Client:
        def __init__(self, run, config):
            pass

        def send(self, line):
            tries.append(line)
            if len(tries) == 1 and not (fault == "hangs" and released.wait(100)):
                raise ConnectionError("no route")
            sent.append(line["step"])

        def end(self, finished):
            sent.append(finished)

    monkeypatch.setattr(refusals, "require_client", lambda config: None)
    monkeypatch.setattr(trackers, "_Wandb", Client)
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 0.1 if fault == "hangs" else 60)
    assert jf.train(changed(config, train__tracker="wandb"), "run").metrics["step"] == 4
    assert sent == ([] if fault == "hangs" else [2, 4, 4, True])
    assert sum(("may lack" if fault == "hangs" else "no route") in line for line in messages) == 1
    released.set()


def test_a_missing_client_names_its_extra(config, monkeypatch):
    monkeypatch.setattr(trackers.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(jf.InputError, match="`mlflow` extra"):
        jf.train(changed(config, train__tracker="mlflow"), "run")
