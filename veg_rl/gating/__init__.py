"""A gate that makes a model answer when another call would not help: train it, measure it, deploy it."""

from veg_rl.gating.agent import GatedAgent, Response
from veg_rl.gating.evaluation.running import evaluate_gate
from veg_rl.gating.evaluation.tables import format_evaluation
from veg_rl.gating.fit.description import format_gate
from veg_rl.gating.fit.training import smallest_budget, train_gate
from veg_rl.gating.gate import Gate

__all__ = [
    "Gate",
    "GatedAgent",
    "Response",
    "evaluate_gate",
    "format_evaluation",
    "format_gate",
    "smallest_budget",
    "train_gate",
]
