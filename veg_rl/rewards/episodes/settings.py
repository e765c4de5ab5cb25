"""The settings of the VEG reward, whatever trainer it is used in."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from veg_rl.audit.settings import Thresholds
from veg_rl.errors import InputError
from veg_rl.files import validating
from veg_rl.rewards.credit import CreditRule
from veg_rl.rewards.rivals import RIVALS

_AUDIT = Thresholds()
_STOP_WEIGHT = 0.5  # if only `look_factor` is set


def setting(default: Any, help: str) -> Any:
    """A dataclass field that TRL's parser turns into a flag."""
    return field(default=default, metadata={"help": help})


@dataclass
class RewardSettings:
    step_weight: float = setting(2.0, "Weight of the per-turn credit, relative to the outcome.")
    needless_call_weight: float | None = setting(1.0, "Weight against a call when confident and right.")
    misled_answer_weight: float | None = setting(4.0, "Weight against an answer when confident and wrong.")
    missed_call_weight: float = setting(0.25, "Weight against answering at once where a survey found a crop.")
    aim_weight: float = setting(1.0, "Weight of the cross-entropy of the coordinates that a survey found.")
    stop_weight: float | None = setting(
        None, "Selects the branches' cross-entropy, in place of those two. 0 turns all branches off."
    )
    look_factor: float | None = setting(
        None, "Selects the cross-entropy too, and weighs its look branch as a multiple of stop_weight."
    )
    format_weight: float = setting(0.0, "Weight of the format reward, which is added to the outcome.")
    credit: Literal["veg", "no_veg", "raw_veg", "flat"] = setting(
        "veg", "What a call earns: the VEG credit, its penalties alone, its plain VEG, or -idle_penalty."
    )
    credit_to: Literal["turn", "rollout", "reward"] = setting(
        "turn", "Where credit goes: to each turn's advantage, to the whole rollout's, or into the reward."
    )
    rival: str | None = setting(None, f"A published reward to use in place of ours: {', '.join(RIVALS)}.")
    rival_weight: float | None = setting(None, "Weight of the rival's own term. Default: the published one.")
    counterfactuals: int = setting(3, "Random crops that each real crop is compared with.")
    tau_sat: float = setting(CreditRule.tau_sat, "A call made at a gap above this is saturated.")
    veg_epsilon: float = setting(CreditRule.epsilon, "A gain below this counts as none.")
    tau_sat_text: float = setting(_AUDIT.tau_sat_text, "Like tau_sat, for the likelihood of free text.")
    epsilon_text: float = setting(_AUDIT.epsilon_text, "Like veg_epsilon, for free text.")
    saturated_penalty: float = setting(CreditRule.saturated_penalty, "Cost of a saturated call.")
    idle_penalty: float = setting(CreditRule.idle_penalty, "Cost of any other call that earns nothing.")
    credit_cap: float = setting(CreditRule.credit_cap, "The most that one rollout can earn.")
    credit_floor: float = setting(CreditRule.credit_floor, "Floor on the credit from a turn onward.")

    def check(self) -> None:
        for name in ("credit", "credit_to"):
            if getattr(self, name) not in (choices := get_args(RewardSettings.__annotations__[name])):
                raise InputError(f"`{name}` is one of {', '.join(choices)}, not {getattr(self, name)!r}")
        weights = "step_weight", "needless_call_weight", "misled_answer_weight", "stop_weight", "look_factor"
        for name in (
            *weights,
            "aim_weight",
            "missed_call_weight",
            "format_weight",
            "saturated_penalty",
            "idle_penalty",
            "credit_cap",
        ):
            if not (getattr(self, name) or 0) >= 0:
                raise InputError(f"`{name}` must be 0 or more, not {getattr(self, name)}")
        if not self.credit_floor <= 0:
            raise InputError(f"`credit_floor` must be 0 or less, not {self.credit_floor}")
        if not self.counterfactuals > 0:
            raise InputError(f"`counterfactuals` must be above 0, not {self.counterfactuals}")
        with validating("bad setting"):
            self.thresholds()
        self._check_rival()

    def _check_rival(self) -> None:
        if self.rival is None:
            if self.rival_weight is not None:
                raise InputError("`rival_weight` needs a `rival`")
        elif self.rival not in RIVALS:
            raise InputError(f"`rival` is one of {', '.join(RIVALS)}, not {self.rival!r}")
        elif self.step_weight or any(self.branch_weights) or self.format_weight:
            raise InputError(
                "a `rival` is the whole reward; set `step_weight`, `stop_weight` and `format_weight` to 0"
            )
        elif not (self.rival_weight or 0) >= 0:
            raise InputError(f"`rival_weight` must be 0 or more, not {self.rival_weight}")

    def thresholds(self) -> Thresholds:
        return Thresholds(
            tau_sat=self.tau_sat,
            epsilon=self.veg_epsilon,  # TRL's own `epsilon` is its clipping range
            tau_sat_text=self.tau_sat_text,
            epsilon_text=self.epsilon_text,
        )

    def credit_rule(self, *, free_text: bool = False) -> CreditRule:
        amounts = self.saturated_penalty, self.idle_penalty, self.credit_cap, self.credit_floor
        return CreditRule(*self.thresholds().of(free_text=free_text), *amounts)

    @property
    def two_sided(self) -> bool:
        return self.stop_weight is None and self.look_factor is None

    @property
    def branch_weights(self) -> tuple[float, float]:
        """Of a stop branch and of a look branch, under whichever loss is selected."""
        if self.two_sided:
            return self.needless_call_weight or 0.0, self.misled_answer_weight or 0.0
        stop = _STOP_WEIGHT if self.stop_weight is None else self.stop_weight
        return stop, stop * (self.look_factor or 0.0)

    @property
    def has_branches(self) -> bool:
        return any(self.branch_weights) or self.uses_needs

    @property
    def uses_needs(self) -> bool:
        return self.two_sided and bool(self.missed_call_weight or self.aim_weight)

    @property
    def needs_veg(self) -> bool:
        return bool(self.step_weight) and self.credit in ("veg", "raw_veg")

    @property
    def needs_saturation(self) -> bool:
        return any(self.branch_weights) or bool(self.step_weight and self.credit in ("veg", "no_veg"))
