"""Where the cells of the tables lead: each figure about calls or groups, to the examples that it counts."""

from collections.abc import Mapping, Sequence

from veg_rl.audit.figures.schema import Summary
from veg_rl.audit.figures.steps import POSITIONS
from veg_rl.audit.render.named_figures import FIGURES
from veg_rl.audit.render.pages.calls import Kind, at_position, of_tool
from veg_rl.audit.render.pages.examples import at_step, caused_by, ended_after, link
from veg_rl.audit.render.tables import CAUSE_NAMES, GROUP_NAMES, Cell, Number, Table

_Filters = Mapping[str, str]
_Labels = Mapping[str, _Filters]  # the filters that a row's or a column's label stands for


def _calls(kinds: Mapping[str, Kind]) -> dict[str, _Filters]:
    return {label: {"call": kind} for label, kind in kinds.items()}


_STEP = _calls(
    dict.fromkeys(("Scored", "Mean VEG", "dM_real", "dM_cf"), Kind.SCORED)
    | {"Calls": Kind.MADE, "Saturated %": Kind.SATURATED, "Wasted %": Kind.WASTED, "Harmful %": Kind.HARMFUL}
)
_STEP_ROWS: _Labels = {
    "all": {},
    **{f"call {name}": {"among": at_position(name)} for name in POSITIONS},
    "correct": {"answer": "right"},
    "wrong": {"answer": "wrong"},
    **{kind: {"among": kind} for kind in (Kind.SATURATED, Kind.UNSATURATED)},
}
_GROUPS: _Labels = {label: {"group": name} for name, label in GROUP_NAMES.items()}
_FIGURES: _Labels = {
    FIGURES["calls"].heading: {"call": Kind.MADE},
    **{FIGURES[kind].heading: {"call": Kind.SCORED, "reading": kind} for kind in ("gap", "likelihood")},
    **{FIGURES[name].heading: {"group": name} for name in GROUP_NAMES},
}
_FAILED = {"Malformed": Kind.MALFORMED, "Tool errors": Kind.TOOL_ERROR, "Passed through": Kind.PASSED_THROUGH}


def in_report(summary: Summary, table: Table, row: Sequence[Cell], column: int) -> str | None:
    """The link of one cell, or None. The viewer shows only the tool arm's calls."""
    title, free_text, _ = table.title.partition(" of free text")
    label, heading = str(row[0]), table.header[column]
    reading = {"reading": "likelihood" if free_text else "gap"}
    rows: _Labels
    columns: _Labels
    match title:
        case "Step level":
            rows, columns = {label: {**_STEP_ROWS[label], **reading}}, _STEP
        case "Tools":
            # A tool with no VEG has its dM_real from the calls that passed through.
            passed = _calls({"dM_real": Kind.PASSED_THROUGH}) if row[2] == 0 else {}
            rows, columns = {label: {"among": of_tool(label), **reading}}, _STEP | passed
        case "Look-alike crops":
            rows, columns = {label: reading}, _calls({heading: Kind.LOOK_ALIKE})
        case "Other measures and guards" if summary.step:
            kind = summary.step.reading
            changes = (f"Change of {kind} with {crop} crop" for crop in ("the real", "a random"))
            rows = _calls(
                dict.fromkeys((*changes, "Largest VEG of a trajectory"), Kind.SCORED)
                | {"POER: saturated calls after the first, %": Kind.SATURATED_LATER}
            )
            columns = {heading: {"reading": kind}}
        case "Arms":
            rows, columns = {"tool": {}}, _FIGURES
        case "Failed and passed-through calls":
            rows, columns = {"tool": {}}, _calls(_FAILED)
        case "Behaviour":
            rows = {"All rollouts": {}, **_GROUPS}
            columns = _calls({"Tiny crops %": Kind.TINY, "Repeated crops %": Kind.REPEATED})
        case "Aim":
            hits = {"Crops": Kind.HIT, "Random crops": Kind.COUNTERFACTUAL_HIT}[label]
            rows, columns = {label: {}}, _calls({"Show the answer %": hits, "Gold box covered %": Kind.AIMED})
        case "Accuracy by number of calls":
            calls = int(label) if label.isdecimal() else label
            rows, columns = {label: {"only": ended_after(calls)}}, {"Rollouts": {}}
        case "Groups":
            rows, columns = _GROUPS, {"Share %": {}}
        case "Causes of Mode 1":
            rows = {words: {"only": caused_by(cause)} for cause, words in CAUSE_NAMES.items()}
            columns = {"Rollouts": {}}
        case "VEG by category" | "Groups by category":
            rows, columns = {label: {"category": label}}, _FIGURES
        case "VEG by training step" | "Groups by training step":
            rows, columns = {label: {"only": at_step(label)}}, _FIGURES
        case _:
            return None
    if label in rows and heading in columns and _counts_any(row[column]):
        return link(**rows[label], **columns[heading])
    return None


def in_comparison(table: Table, row: Sequence[Cell], column: int) -> str | None:
    """A figure of one run leads to that run's calls or group. A change has no examples of its own."""
    if table.labels == 2:
        shared, side, heading = {"category": str(row[0])}, row[1], table.header[column]
    else:
        shared, side, heading = {}, table.header[column], str(row[0])
    known = {**_FIGURES, **{f"{label}, %": own for label, own in _GROUPS.items()}}
    own = (known | _calls({"Wasted calls an item": Kind.WASTED})).get(heading)
    if not (own and side in ("Before", "After") and _counts_any(row[column])):
        return None
    suffix = "_before" * (side == "Before")
    return link(**shared, **{name + suffix * (name != "reading"): value for name, value in own.items()})


def _counts_any(cell: Cell) -> bool:
    """A mean of 0 has examples. A count or a share of 0 has none, and nor has a missing figure."""
    if isinstance(cell, Number):
        return cell.figure.value is not None and (cell.figure.value != 0 or cell.style != cell.style.unsigned)
    return str(cell) not in ("", "0")
