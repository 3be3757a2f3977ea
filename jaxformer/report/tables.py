"""Tables of plain text, for the terminal and the pages alike."""

import dataclasses
from collections.abc import Sequence

from jaxformer.util.console import escaped

ABSENT = "-"


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows under a header, which may be empty. The columns from `numbers_from` on are aligned to the right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers_from: int | None = None

    def is_numeric(self, column: int) -> bool:
        """Whether a column is aligned to the right."""
        return self.numbers_from is not None and column >= self.numbers_from

    def print(self) -> None:
        """To standard output. No cell is cut short, and no line is wrapped in a pipe."""
        import rich.box
        import rich.console
        import rich.table

        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_header=bool(self.header), show_edge=False)
        table.pad_edge = False
        for column, name in enumerate(self.header or [""] * len(self.rows[0])):
            table.add_column(escaped(name), justify="right" if self.is_numeric(column) else "left", overflow="fold")
        for row in self.rows:
            table.add_row(*map(escaped, row))
        console = rich.console.Console(markup=False, emoji=False, highlight=False, color_system=None)
        if not console.is_terminal:
            console.width = 10_000
        with console.capture() as drawn:
            console.print(table)
        print(*(line.rstrip() for line in drawn.get().splitlines()), sep="\n")


def duration(seconds: float) -> str:
    """Such as 12.3 s or 1:02:03."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{seconds:.1f} s" if seconds < 100 else f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
