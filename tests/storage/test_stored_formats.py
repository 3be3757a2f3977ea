"""What earlier releases stored still loads, and resumes to the same loss."""

import json
import shutil
from pathlib import Path

import pytest

import jaxformer as jf
from jaxformer.storage.run_folder import RunFolder
from jaxformer.util.files import FORMAT_VERSION
from tests.fixtures.make import output
from tests.support import TASKS


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_runs_load_and_resume(tmp_path, monkeypatch, version, task):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / f"fixtures/format_{version}", tmp_path / "stored"))
    expected = json.loads(Path("expected.json").read_text())[task]
    for folder in [task, "export"] if task == "lm" else [task]:
        assert output(folder) == pytest.approx(expected["output"], abs=1e-4)
    result = jf.train(RunFolder(task).record().config, task)
    assert result.metrics["valid_loss"] == pytest.approx(expected["valid_loss"], abs=1e-4)
