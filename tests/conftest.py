import logging
import os

import pytest

# Tiny models spend their time in the compiler, so it is told to hurry. Child processes inherit both settings.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXFORMER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    from tests.support import write_sample_files

    return write_sample_files(tmp_path_factory.mktemp("files"))


@pytest.fixture(scope="session")
def trained(files, tmp_path_factory):
    """trained(task) gives the (config, folder, result) of a short run. Tests must not change the folder."""
    import jaxformer as jf
    from tests.support import tiny_config

    runs = {}

    def get(task):
        if task not in runs:
            config, folder = tiny_config(task, files), tmp_path_factory.mktemp(task)
            runs[task] = config, folder, jf.train(config, folder)
        return runs[task]

    return get


@pytest.fixture
def messages():
    """What the package logs during a test."""
    from jaxformer.console import show_progress

    show_progress()
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("jaxformer").addHandler(handler)
    yield lines
    logging.getLogger("jaxformer").removeHandler(handler)


@pytest.fixture
def cli(capsys):
    """cli(*arguments) runs a command in this process and gives (exit code, standard output, standard error)."""
    from jaxformer.cli import main

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run
