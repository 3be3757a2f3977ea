"""Filling the templates. Every value is escaped, so users' text and a model's output stay text."""

import functools
from pathlib import Path
from typing import Any

import jinja2

from jaxformer.errors import InputError
from jaxformer.util.files import write_text


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    return jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )


def render(template: str, **values: Any) -> str:
    """A whole page, with its style and script inside it."""
    # A file's name may hold bytes that are not characters.
    return _templates().get_template(template).render(values).encode(errors="replace").decode()


def write_out(path: Path, page: str) -> None:
    """Write a page where a command's --out says."""
    try:
        write_text(path, page)
    except (FileExistsError, NotADirectoryError, FileNotFoundError, PermissionError) as error:
        raise InputError(f"cannot write {path} ({error.strerror}); choose another --out.") from error
