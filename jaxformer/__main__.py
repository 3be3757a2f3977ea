"""`python -m jaxformer` is the `jaxformer` command."""

from jaxformer.cli import run

run()
