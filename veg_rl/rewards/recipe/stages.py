"""The recipe: audit, survey, teach the aim, train with VEG, audit again, and compare."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from trl import ModelConfig, get_peft_config

from veg_rl.agent.loading import REMEMBERED
from veg_rl.audit import AuditSettings, compare, format_summary, format_survey
from veg_rl.audit.figures.survey import findings
from veg_rl.audit.runs.reporting import as_found, report
from veg_rl.audit.runs.series import free_memory
from veg_rl.audit.store.folder import Run
from veg_rl.claims import Identity
from veg_rl.data import fingerprint
from veg_rl.errors import InputError
from veg_rl.files import check_writable, read_json, write_json
from veg_rl.models.encoders import make_encoder
from veg_rl.models.functions import digest_of
from veg_rl.models.services import ServiceSettings
from veg_rl.nouns import Sample
from veg_rl.rewards.common.flags import parse_flags
from veg_rl.rewards.common.output_folder import RECIPE, claim_training, training_identity
from veg_rl.rewards.common.progress import show_progress, timed
from veg_rl.rewards.common.saving import announce_limit, check_before_start, newest_checkpoint
from veg_rl.rewards.common.sharding import release
from veg_rl.rewards.common.starter import Starter
from veg_rl.rewards.episodes import monitor
from veg_rl.rewards.episodes.grading import AuditGrading, load_reward_funcs
from veg_rl.rewards.grpo import forecast, reward_functions
from veg_rl.rewards.grpo.config import VegConfig
from veg_rl.rewards.grpo.forecast import Forecast, check_disk, context_of
from veg_rl.rewards.grpo.trainer import VegTrainer
from veg_rl.rewards.recipe import surveying
from veg_rl.rewards.recipe.audits import Audits
from veg_rl.rewards.recipe.items import Splits
from veg_rl.settings.audit import SurveySettings
from veg_rl.settings.training import RecipeConfig

log = logging.getLogger(__name__)

_SHOWN = {"veg/accuracy": "accuracy", "veg/calls": "calls", "veg/calibrated": "calibrated"}
KINDS = RecipeConfig, VegConfig
_RECIPE_DEFAULTS = {
    "output_dir": "runs/grpo_veg",
    "ddp_timeout": 24 * 3600,  # processes wait for one another's audits
}


def parse_settings(
    flags: Sequence[str], defaults: Mapping[str, Any], overrides: Mapping[str, Any] | None = None
) -> tuple[RecipeConfig, VegConfig, ModelConfig]:
    """Parse TRL's flags and the recipe's. Flags override `defaults`, and `overrides` override both."""
    return parse_flags(KINDS, flags, {**_RECIPE_DEFAULTS, **defaults}, overrides)


def run_recipe(recipe: RecipeConfig, training: VegConfig, model: ModelConfig) -> dict[str, Any] | None:
    """Leave the trained model in `training.output_dir`, and return the comparison on the main process.

    The same call again skips the stages that have finished, and trains on from the newest checkpoint.
    """
    with _warning_once(monitor.log, reward_functions.log, forecast.log), ExitStack() as held:
        run = _Run(recipe, training, model)
        main = training.process_index == 0
        with training.main_process_first(local=False):
            if main:
                held.enter_context(claim_training(run.trained, RECIPE, run.identity(), run.set_aside))
                run.announce()
        run.audit("before", run.starter.checkpoint.name)
        if not (run.trained / REMEMBERED).exists():  # the trainer writes it last
            with timed(run.audits, "survey", main=main):
                items = run.survey()
            with timed(run.audits, "lessons", main=main):
                taught = run.teach(items)
            with timed(run.audits, "grpo", main=main):
                run.train(taught, items)
            free_memory()
        run.audit("after", run.trained)
        if not main:
            return None
        comparison = compare(run.audits / "before", run.audits / "after", page=run.audits / "compare.html")
        write_json(run.audits / "compare.json", comparison)
        return comparison


class _Run:
    """The constructor runs every check that needs no weights, because the first audit may take hours."""

    def __init__(self, recipe: RecipeConfig, training: VegConfig, model: ModelConfig) -> None:
        self._recipe, self._training = recipe, training
        self.trained = Path(training.output_dir)
        self.audits = Path(recipe.audit_dir or self.trained)
        for folder in (self.trained, self.audits):
            check_writable(folder)
        if (self.audits / "after" / "run.json").exists() and not (self.trained / REMEMBERED).exists():
            raise InputError(f"{self.audits / 'after'} holds another run; choose a new audit_dir")
        check_before_start(training)
        self._reward_funcs = load_reward_funcs(recipe.reward_funcs)
        terms = reward_functions.RewardFunctions.of(training, self._reward_funcs)
        seed = training.seed if recipe.audit_seed is None else recipe.audit_seed
        settings = AuditSettings(levels=recipe.audit_levels, corruptions=recipe.audit_corruptions, seed=seed)
        self._splits = Splits.of(recipe, seed, choosing=bool(training.metric_for_best_model))
        self.items, self.held_out = self._splits.training, self._splits.held_out
        training.check_enough(self._splits.weighted(self.items))

        self.starter = Starter.find(model, training)
        self._functions = ServiceSettings.of(training).functions
        self._dialect = self.starter.dialect(recipe, self._functions)

        checkpoint, dialect = self.starter.checkpoint, self._dialect
        encoder = make_encoder(checkpoint.load_processor(), dialect)
        self._forecast = Forecast.of(self.items, training.for_training(dialect), encoder)
        if training.process_index == 0:
            self._forecast.check(*context_of(checkpoint.config, training))
        context = Forecast.of(self.held_out, dialect, encoder).context_needed(checkpoint.config)
        # By its name, so that an audit in a process of its own can load it again.
        named = zip(recipe.reward_funcs or (), self._reward_funcs, strict=True)
        grading = next(
            (AuditGrading(training.correct_by, name) for name, func in named if func is terms.grades), None
        )
        self._audits = Audits(
            self.audits,
            self.held_out,
            settings,
            dialect,
            training,
            self.starter.dtype,
            context,
            grading,
            in_4bit=checkpoint.in_4bit,
        )

    def identity(self) -> Identity:
        """Everything that the trained weights depend on."""
        videos = any(sample.question.video for sample in (*self.items, *self.held_out))
        return Identity(
            model=self.starter.identity(),
            items={"training": fingerprint(self.items), "held_out": fingerprint(self.held_out)},
            dialect=(self._dialect if videos else self._dialect.without_video()).model_dump(mode="json"),
            recipe=Identity.of(self._recipe).without("max_calls", "max_pixels"),  # the dialect has those
            reward_funcs=self._recipe.reward_funcs,
            code=[*map(digest_of, self._reward_funcs), *self._functions.describe().values()],
            **training_identity(self._training),
        )

    def set_aside(self, step: int) -> None:
        """Before a finished run is extended, so that its verdict is not taken for the longer run's."""
        if (after := self.audits / "after").exists():
            after.rename(after.with_name(f"after-step-{step}"))
        for name in ("compare.json", "compare.html"):
            (self.audits / name).unlink(missing_ok=True)

    def audit(self, stage: str, checkpoint: str | Path) -> None:
        main = self._training.process_index == 0
        if main:
            log.info("Auditing the model %s training.", stage)
        self._audits.run(stage, checkpoint)
        if main:
            log.info("\n%s\n", format_summary(report(self.audits / stage), tables=False))
        free_memory()

    def announce(self) -> None:
        announce_limit(self._training)
        if not (self.trained / REMEMBERED).exists():
            checkpoint, dtype = self.starter.checkpoint, self.starter.dtype
            config, in_4bit = checkpoint.config, checkpoint.in_4bit
            log.info(
                self._forecast.describe(
                    config, self._training, dtype, adapted=self.starter.adapted, in_4bit=in_4bit
                )
            )
            if not (self.starter.adapted or newest_checkpoint(self.trained)):
                log.info(check_disk(config, self._training, dtype))

    def survey(self) -> list[Sample]:
        """The items that training draws from, each with its need and the box that was found for it."""
        recipe, training = self._recipe, self._training
        if not recipe.survey:
            return [replace(sample, need=None) for sample in self.items]
        if all(sample.need for sample in self.items):
            return self.items
        seed = self._audits.settings.seed
        # A survey that has begun keeps its items, though the batch may since have been made smaller.
        if recipe.survey_items is None and (begun := self.audits / "survey" / "run.json").exists():
            recipe = replace(recipe, survey_items=read_json(begun)["items"]["count"])
        training.distributed_state.wait_for_everyone()
        items = surveying.items_to_survey(self._splits.weighted(self.items), recipe, training, seed)
        thresholds = training.thresholds()
        settings = AuditSettings(seed=seed, tau_sat=thresholds.tau_sat, tau_sat_text=thresholds.tau_sat_text)
        encoder = make_encoder(self.starter.checkpoint.load_processor(), self._dialect)
        context = Forecast.of(items, self._dialect, encoder).context_needed(self.starter.checkpoint.config)
        searching = SurveySettings(depth=recipe.survey_depth)
        surveys = replace(
            self._audits, samples=items, settings=settings, context=context, searching=searching
        )
        surveys.run("survey", self.starter.checkpoint.name)
        if training.process_index == 0:
            log.info("\n%s\n", format_survey(report(self.audits / "survey"), tables=False))
        training.distributed_state.wait_for_everyone()
        free_memory()
        found = findings(Run.of_any_kind(self.audits / "survey").records, thresholds)
        return [as_found(sample, found[sample.id]) for sample in items if sample.id in found]

    def teach(self, items: list[Sample]) -> Starter:
        """The model that GRPO starts from."""
        if self._recipe.survey and not surveying.is_telling(items) and self._training.process_index == 0:
            log.warning("The survey found too few crops to teach from, so GRPO takes every surveyed item.")
        if not (self._recipe.lesson_epochs and surveying.is_telling(items)):
            return self.starter
        if self._training.resume_from_checkpoint and not (self.trained / "lessons").exists():
            return self.starter  # that checkpoint's weights would replace what they taught
        reasons = surveying.reasons(self.audits / "before")
        taught = surveying.teach_aim(
            self.starter, self._dialect, items, self._recipe, self._training, keep_reasoning=reasons
        )
        free_memory()
        return taught

    def train(self, starter: Starter, items: list[Sample]) -> None:
        start = self._training.resume_from_checkpoint or newest_checkpoint(self.trained)
        if self._training.process_index == 0:
            reward = "with the VEG reward" if self._training.needs_veg else "without VEG"
            log.info("Training %s%s.", reward, f", from {start}" if start else "")
        trainer = VegTrainer(
            starter.load(self._training),
            self._training,
            self._splits.weighted(
                surveying.chosen(items, self._training) if self._recipe.choose_items else items
            ),
            self._dialect,
            reward_funcs=self._reward_funcs,
            held_out=self._splits.watched,
            processing_class=self.starter.checkpoint.load_processor(),
            peft_config=get_peft_config(starter.config),
        )
        show_progress(trainer, "training", _SHOWN)
        trainer.train(resume_from_checkpoint=start)
        if self._training.load_best_model_at_end and self._training.process_index == 0:
            log.info(
                "The model is that of step %s, whose audit was the best.", trainer.state.best_global_step
            )
        trainer.save_state()
        trainer.save_model()
        release(trainer)


@contextmanager
def _warning_once(*loggers: logging.Logger) -> Iterator[None]:
    """Drop repeated warnings: the trainer reruns checks that the recipe ran before its first audit."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in said
        said.add(record.getMessage())
        return new

    with ExitStack() as undo:
        for logger in loggers:
            logger.addFilter(is_new)
            undo.callback(logger.removeFilter, is_new)
        yield
