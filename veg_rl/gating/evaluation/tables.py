"""A gate's evaluation, for the terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from veg_rl.audit.figures.stats import Estimate
from veg_rl.audit.render.tables import (
    CHANGE,
    COUNT,
    GROUP_NAMES,
    POINTS,
    RATE,
    Cell,
    Table,
    blocks,
    paragraphs,
)
from veg_rl.gating.features import KIND_NAMES
from veg_rl.gating.fit.description import BOUNDS, described, lost_rescues
from veg_rl.gating.gate import CANDIDATE_NAMES, CLASSIFIERS, Candidate

RULE_NAMES = {
    "always_allow": "Always allow",
    "gate": "The gate",
    "confidence": "Confidence threshold",
    "call_limit": "Call limit",
    "never_call": "Never call",
    **BOUNDS,
}

_Figures = Mapping[str, Any]


def format_evaluation(figures: _Figures, *, tables: bool = True) -> str:
    details = [*_tables(figures), paragraphs(_settings(figures))] if tables else []
    warnings = paragraphs(figures["warnings"], "Warning: ")
    return blocks(*details, paragraphs(_findings(figures), "* "), warnings)


def _tables(figures: _Figures) -> list[Table]:
    accuracy: list[list[Cell]] = []
    costs: list[list[Cell]] = []
    for name, title in RULE_NAMES.items():
        if name not in figures["rules"]:  # an evaluation from before the ceiling and the floor
            continue
        rule, gated = figures["rules"][name], name != "always_allow"
        change = POINTS.of(rule, "acc_change") if gated else ""
        lost = lost_rescues(rule) if gated else ""
        calls_saved = RATE.of(rule, "calls_saved") if gated else ""
        tokens_saved = RATE.of(rule, "tokens_saved") if gated else ""
        accuracy.append([title, RATE.of(rule, "accuracy"), change, lost])
        costs.append([title, COUNT.of(rule, "calls"), calls_saved, COUNT(rule["tokens"]), tokens_saved])
    groups: list[list[Cell]] = [
        [title, *(RATE.of(figures["groups"][side][name], "share") for side in ("ungated", "gated"))]
        for name, title in GROUP_NAMES.items()
    ]
    heading = f"Accuracy on {figures['n']} items, with 95% intervals"
    return [
        Table(heading, ["", "Accuracy, %", "Change", "Rescues lost"], accuracy),
        Table("Cost of an item", ["", "Calls", "Saved, %", "Tokens", "Saved, %"], costs),
        Table("Groups, %", ["", "No gate", "Behind the gate"], groups),
    ]


def _settings(figures: _Figures) -> list[str]:
    def shown(value: float | None) -> str:
        return "none" if value is None else f"{value:.6g}"

    def gate(own: _Figures) -> str:
        return described(_chosen(own), own["threshold"], own.get("most_calls"))

    return [
        f"For {KIND_NAMES[kind]} the gate is {gate(own)}. The baselines were "
        f"set on its audits, within its budget: confidence {shown(own['confidence'])}, "
        f"call limit {shown(own['call_limit'])}."
        for kind, own in figures["settings"].items()
    ]


def _chosen(settings: _Figures) -> Candidate:
    chosen: Candidate = settings.get("chosen", "classifier")  # earlier evaluations knew no other
    return chosen


def _findings(figures: _Figures) -> Iterator[str]:
    saved = [of for of in ("calls", "tokens") if figures[f"{of}_saved"] is not None]
    savings = " and ".join(f"{RATE.of(figures, f'{of}_saved')}% of {of}" for of in saved)
    cost = f"The gate saves {savings}." if "calls" in saved else "The model never calls."
    if (time := figures["time_saved"]) is not None:
        ci = figures["time_saved_ci"]
        change = Estimate(-time, ci and (-ci[1], -ci[0]))
        verdict = {-1: "so it saves time", 0: "which shows no saving", 1: "so it costs time"}[
            change.direction
        ]
        cost += f" Wall time changes by {POINTS(change)}%, {verdict}."
    yield cost
    yield (
        f"Accuracy changes by {POINTS.of(figures, 'acc_change')} points. It loses "
        f"{figures['rescues_lost']} of the {figures['rescues']} answers that calls had rescued."
    )
    rules = figures["rules"]
    if "ceiling" in rules and "calls" in saved:
        yield (
            f"Stopping once the model is sure and right would save {RATE.of(rules['ceiling'], 'calls_saved')}"
            "% of calls. Stopping at random, for the same saving as the gate's, changes accuracy by "
            f"{POINTS.of(rules['random'], 'acc_change')} points."
        )
    chosen = {_chosen(own) for own in figures["settings"].values()}
    if not any(name in CLASSIFIERS for name in chosen):
        names = " and a ".join(sorted(CANDIDATE_NAMES[name] for name in chosen))
        yield f"The gate is a {names}, since no classifier did better on its audits."
        return
    plain = figures["against_threshold"]
    yield (
        f"The classifier {'beats' if plain['gate_is_better'] else 'does not beat'} a plain confidence "
        f"threshold: {CHANGE.of(plain, 'calls_change')} calls an item, against the threshold that in "
        f"hindsight best matches its accuracy ({plain['accuracy']:.1%} with {plain['calls']:.2f} calls)."
    )
