"""Everything that one audit is asked to do, as typed settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from veg_rl.agent.dialect import Dialect
from veg_rl.audit.settings import AuditSettings, SurveySettings
from veg_rl.audit.store.workload import Workload
from veg_rl.errors import InputError
from veg_rl.models.dialect_choice import DialectChoice
from veg_rl.models.keywords import sort_keywords
from veg_rl.models.model import Model, Source
from veg_rl.models.services import ServiceSettings
from veg_rl.nouns import Sample


@dataclass(frozen=True)
class AuditPlan:
    model: Model
    data: str | Path | Sequence[Sample] | None
    settings: AuditSettings = field(default_factory=AuditSettings)
    dialect: DialectChoice = field(default_factory=DialectChoice)
    services: ServiceSettings = field(default_factory=ServiceSettings)
    image_root: str | Path | None = None
    limit: int | None = None
    trajectories: str | Path | None = None
    encoding: str | None = None
    skip_check: bool = False
    shard: str | None = None
    survey: str | Path | None = None  # a finished survey of the items, whose needs join the audit
    searching: SurveySettings | None = None  # with this, the run is itself a survey

    @classmethod
    def of(
        cls,
        model: Source | Model,
        data: str | Path | Sequence[Sample] | None,
        settings: AuditSettings | None,
        keywords: Mapping[str, Any],
    ) -> Self:
        """From the arguments of `run_audit`."""
        kinds = Model, AuditSettings, DialectChoice, ServiceSettings, cls
        options, changes, dialect, services, own = sort_keywords(keywords, *kinds)
        if nested := own.keys() & {"model", "data", "settings", "services", "searching"}:
            raise InputError(f"bad setting: {min(nested)}: unknown key")
        subject, settings = Model.of(model, **options), AuditSettings.taken_from(changes, settings)
        return cls(subject, data, settings, DialectChoice(**dialect), ServiceSettings(**services), **own)

    def with_seed(self, seed: int) -> Self:
        return replace(self, settings=self.settings.model_copy(update={"seed": seed}))

    def offered_dialect(self) -> Dialect:
        """The model's dialect with the user's changes, offering the user's tools."""
        return self.services.functions.offered_in(self.dialect.for_model(self.model))

    def load(self) -> Workload:
        return Workload.load(
            self.data, self.settings, self.image_root, self.limit, self.trajectories, self.encoding
        )
