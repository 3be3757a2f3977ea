import shutil

import pytest

import jaxformer as jf
from jaxformer.storage import checkpoint
from tests.support import assert_same_bits, changed, snapshot, tiny_config


@pytest.fixture(scope="module")
def original(files, tmp_path_factory):
    config, folder = (
        tiny_config("lm", files, train__steps=4, train__checkpoint_every=2),
        tmp_path_factory.mktemp("both"),
    )
    return config, folder, jf.train(config, folder / "run", checkpoint_dir=folder / "store")


def test_the_run_remembers_where_its_checkpoints_are(original, messages):
    config, folder, result = original
    assert checkpoint.saved_steps(folder / "store") == [2, 4] and not (folder / "run/checkpoints").exists()
    assert_same_bits(jf.load(folder / "run")[1], result.variables)
    jf.train(config, folder / "run")
    assert "has finished its 4 steps" in messages[-1]


def test_a_moved_store_is_an_error_until_it_is_named(files, tmp_path):
    config, run = tiny_config("lm", files, train__steps=4, train__checkpoint_every=2), tmp_path / "run"
    jf.train(config, run, checkpoint_dir=tmp_path / "first")
    shutil.move(tmp_path / "first", tmp_path / "second")
    before = snapshot(run)
    for attempt in lambda: jf.train(config, run), lambda: jf.load(run):
        with pytest.raises(jf.InputError, match="that is gone or is not its own"):
            attempt()
    assert snapshot(run) == before
    jf.train(config, run, checkpoint_dir=tmp_path / "second")
    (tmp_path / "second/4/progress/metadata").write_text("{}")
    jf.train(changed(config, train__steps=6), run)
    assert checkpoint.saved_steps(tmp_path / "second") == [2, 4, 6] and (tmp_path / "second/damaged/4").is_dir()


def test_a_copied_run_cannot_train_on_the_original_checkpoints(original, tmp_path):
    config, folder, result = original
    before = snapshot(folder)
    shutil.copytree(folder / "run", tmp_path / "run")
    assert_same_bits(jf.load(tmp_path / "run")[1], result.variables)
    with pytest.raises(jf.InputError, match="is a copy of"):
        jf.train(changed(config, train__steps=6), tmp_path / "run")
    shutil.copytree(folder / "store", tmp_path / "store")
    jf.train(config, tmp_path / "run", checkpoint_dir=tmp_path / "store")
    shutil.move(tmp_path / "run", tmp_path / "moved")
    assert jf.train(config, tmp_path / "moved").metrics["step"] == 4 and snapshot(folder) == before


def test_a_place_that_would_lose_or_mix_checkpoints_is_refused(original, tmp_path):
    config, folder, _ = original
    before = snapshot(folder)
    for run, place, message in [
        (tmp_path / "new", folder / "store", "has something else in it"),
        (tmp_path / "new", folder, "has something else in it"),
        (folder / "run", tmp_path / "empty", "already has checkpoints in"),
        (tmp_path / "new", "s3://bucket/run", "give a gs:// URL"),
    ]:
        with pytest.raises(jf.InputError, match=message):
            jf.train(config, run, checkpoint_dir=place)
    assert snapshot(folder) == before and not list(tmp_path.iterdir())


def test_in_an_object_store_only_committed_steps_count(tmp_path):
    class Bucket(type(tmp_path)):
        def __str__(self):
            return "gs://bucket"

        def glob(self, pattern):
            return tmp_path.glob(pattern)

    for step in "12":
        (tmp_path / step).mkdir()
    (tmp_path / "1/commit_success.txt").touch()
    assert checkpoint.saved_steps(Bucket()) == [1]
