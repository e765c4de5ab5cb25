"""Accuracy against calls, over all thresholds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from veg_rl.gating.evaluation.tables import RULE_NAMES

_STYLES = {
    "gate": ("C0", "o"),
    "confidence": ("C1", "s"),
    "call_limit": ("C2", "D"),
    "always_allow": ("black", "^"),
    "never_call": ("0.5", "v"),
    "ceiling": ("C4", "*"),
    "random": ("C3", "X"),
}


def plot_evaluation(figures: Mapping[str, Any], path: Path) -> None:
    figure = Figure(figsize=(7, 4.6), layout="constrained")
    axes = figure.subplots()
    for name, (colour, marker) in _STYLES.items():
        if curve := figures["curves"].get(name):
            line = ".:" if name == "call_limit" else "-"
            axes.plot(curve["calls"], curve["accuracy"], line, color=colour, linewidth=1.2)
        rule = figures["rules"][name]
        axes.plot(rule["calls"], rule["accuracy"], marker, color=colour, markersize=8, label=RULE_NAMES[name])
        if rule["accuracy_ci"]:
            axes.plot([rule["calls"]] * 2, rule["accuracy_ci"], color=colour, linewidth=0.8)
    axes.set(xlabel="Calls an item", ylabel="Accuracy")
    title = f"{figures['n']} items. Lines: every threshold. Marks: as set, with 95% intervals"
    axes.set_title(title, size=10)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=100)
