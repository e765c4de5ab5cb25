"""A table as CSV, Markdown or LaTeX. Whatever a cell holds stays text: no formula, markup or command."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence

from veg_rl.audit.tables import Table

_NUMBER = r"[-+]?\d+(?:\.\d+)?"
_FIGURE = re.compile(rf"({_NUMBER})(?: \[({_NUMBER}), ({_NUMBER})\])?")
_MISSING = "-"
_TEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def as_csv(table: Table) -> str:
    """An interval's ends get columns of their own, and a missing value is an empty cell."""
    header, rows = [table.header[0] or "name"], [[str(row[0])] for row in table.rows]
    for index, name in enumerate(table.header[1:], 1):
        cells = [str(row[index]) for row in table.rows]
        found = [_FIGURE.fullmatch(cell) for cell in cells]
        width = 3 if any(match and match[2] for match in found) else 1
        header += [name, f"{name}, low", f"{name}, high"][:width]
        for row, cell, match in zip(rows, cells, found, strict=True):
            parts = match.groups("") if match else ("" if cell == _MISSING else cell, "", "")
            row += parts[:width]
    return csv_text([header, *rows])


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    def inert(cell: object) -> object:
        """A spreadsheet would run a cell that starts like a formula."""
        risky = (
            isinstance(cell, str)
            and cell.lstrip().startswith(tuple("=+-@"))
            and not re.fullmatch(_NUMBER, cell)
        )
        return f"'{cell}" if risky else cell

    csv.writer(file := io.StringIO()).writerows(map(inert, row) for row in rows)
    return file.getvalue()


def as_markdown(table: Table) -> str:
    def line(cells: Sequence[object]) -> str:
        texts = (_one_line(cell) for cell in cells)
        escaped = (
            t if _FIGURE.fullmatch(t) else re.sub(r"[\\`*_\[\]<>|&~$!#:@]", r"\\\g<0>", t) for t in texts
        )
        return f"| {' | '.join(escaped)} |\n"

    rule = "|---" + "|--:" * (len(table.header) - 1) + "|\n"
    return line(table.header) + rule + "".join(map(line, table.rows))


def as_latex(table: Table) -> str:
    """A `tabular` for the booktabs package."""

    def line(cells: Sequence[object]) -> str:
        # In braces, or a row that starts with [ or * would be read as part of the line break before it.
        texts = (_one_line(cell) for cell in cells)
        escaped = (
            f"${t}$".replace(" ", r"\ ")
            if _FIGURE.fullmatch(t)
            else f"{{{t.translate(str.maketrans(_TEX))}}}"
            for t in texts
        )
        return " & ".join(escaped) + " \\\\\n"

    columns = "l" + "r" * (len(table.header) - 1)
    body = f"\\toprule\n{line(table.header)}\\midrule\n{''.join(map(line, table.rows))}\\bottomrule\n"
    return f"\\begin{{tabular}}{{{columns}}}\n{body}\\end{{tabular}}\n"


def _one_line(cell: object) -> str:
    return re.sub(r"[\s\0-\x1f\x7f]+", " ", str(cell))


FORMATS: dict[str, tuple[str, Callable[[Table], str]]] = {
    ".csv": ("CSV", as_csv),
    ".md": ("Markdown", as_markdown),
    ".tex": ("LaTeX", as_latex),
}
