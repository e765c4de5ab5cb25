"""The settings of fitting a gate, and of serving one."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from veg_rl.settings.fields import NAME, Count, Flag, Share


@dataclass
class FitSettings:
    budget: Annotated[float, Field(gt=0, lt=1), "The accuracy that it may lose; 0.01 is one point."] = 0.02
    seed: Annotated[int, "Of the split into folds."] = 0


@dataclass
class ProxySettings:
    host: Annotated[str, "Beyond this machine, set $VEG_RL_GATE_KEY too.", NAME] = "127.0.0.1"
    port: Annotated[int, "0 takes a free one."] = 8001
    open_to_all: Annotated[bool, "Listen beyond this machine with no key."] = False
    dialect: Annotated[
        str | None, "How the agent calls and answers. Default: the gate's.", Flag("NAME_OR_YAML")
    ] = None
    model: Annotated[str | None, "What requests call the model, if not as the gate does.", NAME] = None
    shadow: Annotated[bool, "Log each decision, and pass every request on."] = False
    check_share: Annotated[
        Share, "Of conversations, let through to check the gate against. 0 turns all checks of drift off."
    ] = 0.1
    # An 8K photograph, as PNG in base64, is under that.
    max_body_mb: Annotated[Count, "A larger request gets the status 413."] = 128
