import signal
import time

import pytest

import jaxformer as jf
from jaxformer.storage import checkpoint
from tests.support import assert_same_bits, config_file, finish, losses, start, tiny_config


def wait_for_step(process, folder, step):
    deadline = time.monotonic() + 120
    while not ((folder / "metrics.jsonl").exists() and f'"step": {step},' in (folder / "metrics.jsonl").read_text()):
        assert process.poll() is None and time.monotonic() < deadline, process.communicate()
        time.sleep(0.002)


@pytest.mark.optimised
def test_a_run_stopped_in_every_way_ends_bit_for_bit_as_an_unbroken_one(files, tmp_path):
    config = tiny_config(
        "lm", files, train__steps=1200, train__log_every=7, train__checkpoint_every=100, train__eval_every=400
    )
    jf.train(config, tmp_path / "unbroken")
    folder = tmp_path / "broken"
    command = "train.py", f"--config={config_file(config, tmp_path / 'config.py')}", f"--workdir={folder}"
    for number, step in (signal.SIGTERM, 28), (signal.SIGKILL, 301), (signal.SIGINT, 525):
        wait_for_step(process := start(*command), folder, step)
        process.send_signal(number)
        _, err = finish(process, code=-number if number == signal.SIGKILL else 128 + number)
        assert "Traceback" not in err
        assert number == signal.SIGKILL or step <= checkpoint.saved_steps(folder / "checkpoints")[-1] < 1200
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')  # as a crash in mid-line leaves it
    assert_same_bits(jf.train(config, folder).variables, jf.load(tmp_path / "unbroken")[1])
    assert losses(folder) == losses(tmp_path / "unbroken")
