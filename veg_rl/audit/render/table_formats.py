"""A table as CSV, Markdown or LaTeX. Whatever a cell holds stays text: no formula, markup or command."""

import csv
import io
import re
import textwrap
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from veg_rl.audit.render.tables import Cell, Number, Table

_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
_SIGNS = {"\N{MINUS SIGN}": "-", "≤": r"\leq", "≥": r"\geq", "≈": r"\approx", "→": r"\to"}
# What pdfLaTeX sets in its default font encoding, beyond ASCII: these, and letters with these accents.
_KNOWN = "ßæÆøØœŒłŁ°±·…—“”\u00d7\u2013\u2018\u2019"  # times, en dash, single quotes
_ACCENTED = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")
_LINE = 64  # characters of a row that fit an article's text width at the normal size
_NUMBER = r"[-+]?\d+(?:\.\d+)?"


def _greek(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return rf"$\{name.capitalize() if letter.isupper() else name.lower()}$"


_ESCAPES = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    **{letter: _greek(letter) for letter in _GREEK},
    **{sign: f"${command}$" for sign, command in _SIGNS.items()},
}


def escaped(line: str) -> str:
    text = "".join(map(_character, unicodedata.normalize("NFC", line)))
    return re.sub("-(?=-)", "-{}", text)  # two hyphens would be set as a dash


def _character(one: str) -> str:
    if one in _ESCAPES:
        return _ESCAPES[one]
    accented = ord(one) < 0x180 and _ACCENTED.fullmatch(unicodedata.normalize("NFD", one))
    if one.isascii() or one in _KNOWN or accented:
        return one
    # XeLaTeX and LuaLaTeX get the character. pdfLaTeX would stop at it, and so gets its number.
    return rf"\ifdefined\Umathcode {one}\else[U+{ord(one):04X}]\fi{{}}"


def as_csv(table: Table) -> str:
    """An interval's ends get columns of their own, and a missing value is an empty cell.

    The title is a last column, because a line above the header would trip programs that read the file.
    """
    rows: list[list[str]] = [[] for _ in range(len(table.rows) + 1)]
    for index, name in enumerate([table.header[0] or "name", *table.header[1:]]):
        cells = [cell.parts if isinstance(cell := row[index], Number) else [str(cell)] for row in table.rows]
        width = max([1, *map(len, cells)])
        for row, parts in zip(rows, [[name, f"{name}, low", f"{name}, high"], *cells], strict=True):
            row += [*parts, "", "", ""][:width]
    rows = [[*row, table.title if index else "table"] for index, row in enumerate(rows)]
    return csv_text([*rows, *([f"Warning: {warning}"] for warning in table.warnings)])


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    def inert(cell: object) -> object:
        """A spreadsheet would run a cell that starts like a formula."""
        risky = isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@"))
        return f"'{cell}" if risky and not re.fullmatch(_NUMBER, str(cell)) else cell

    csv.writer(file := io.StringIO()).writerows(map(inert, row) for row in rows)
    return file.getvalue()


def as_markdown(table: Table) -> str:
    def text(cell: Cell) -> str:
        if not isinstance(cell, str):
            return str(cell)
        return re.sub(r"[\\`*_\[\]<>|&~$!#:@]", r"\\\g<0>", _one_line(cell))

    def line(cells: Sequence[Cell]) -> str:
        return f"| {' | '.join(map(text, cells))} |\n"

    below = "".join(f"\nWarning: {text(warning)}\n" for warning in table.warnings)
    rule = "|---" * table.labels + "|--:" * (len(table.header) - table.labels) + "|\n"
    body = line(table.header) + rule + "".join(map(line, table.rows))
    return f"**{text(table.title)}**\n\n{body}{below}"


def as_latex(table: Table) -> str:
    """A `tabular` for the booktabs package, under its title.

    A wide one is set small, with each interval under its value. If it is still too wide, graphicx scales it.
    """
    columns = list(zip(table.header, *table.rows, strict=True))
    wide = sum(max(len(str(cell)) for cell in column) + 3 for column in columns) > _LINE

    def text(cell: Cell) -> str:
        if isinstance(cell, int) or (isinstance(cell, Number) and cell.parts):
            return f"${cell}$".replace(" ", r"\ ")
        # Without braces, a row that starts with [ or * would be read as part of the line break before it.
        return f"{{{escaped(_one_line(cell))}}}"

    def folded(cell: Cell, side: str, width: int) -> str:
        if isinstance(cell, Number) and len(parts := cell.parts) > 1:
            lines = [f"${parts[0]}$", rf"{{\tiny$[{{{parts[1]}}},{{{parts[2]}}}]$}}"]
        else:
            lines = list(map(text, textwrap.wrap(cell, width) if isinstance(cell, str) else [cell]))
        stacked = rf"\begin{{tabular}}[t]{{@{{}}{side}@{{}}}}" + r"\\".join(lines) + r"\end{tabular}"
        return stacked if wide and len(lines) > 1 else text(cell)

    sides = "l" * table.labels + "r" * (len(table.header) - table.labels)

    def line(cells: Sequence[Cell]) -> str:
        own = (folded(cell, side, 10 if side == "r" else 20) for cell, side in zip(cells, sides, strict=True))
        return " & ".join(own) + " \\\\\n"

    title = rf"\multicolumn{{{len(sides)}}}{{l}}{{{text(table.title)}}} \\" + "\n"
    body = f"{title}\\toprule\n{line(table.header)}\\midrule\n{''.join(map(line, table.rows))}\\bottomrule\n"
    tabular = f"\\begin{{tabular}}{{{sides}}}\n{body}\\end{{tabular}}"
    if wide:
        tabular = (
            r"\noindent{\scriptsize\setlength{\tabcolsep}{3pt}\providecommand{\resizebox}[3]{#3}%" + "\n"
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%" + f"\n{tabular}}}}}"
        )
    below = "".join(f"\\par{{\\footnotesize Warning: {text(warning)}}}\n" for warning in table.warnings)
    return f"{tabular}\n{below}"


def _one_line(cell: object) -> str:
    return re.sub(r"[\s\0-\x1f\x7f-\x9f]+", " ", str(cell))


FORMATS: dict[str, tuple[str, Callable[[Table], str]]] = {
    ".csv": ("CSV", as_csv),
    ".md": ("Markdown", as_markdown),
    ".tex": ("LaTeX", as_latex),
}
