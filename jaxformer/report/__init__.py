"""Tables for the terminal and self-contained pages, about runs and models. Those about runs need no JAX."""

from jaxformer.report.run_page import write_report

__all__ = ["write_report"]
