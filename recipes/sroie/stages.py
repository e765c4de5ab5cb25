"""The recipe's stages. Each leaves a folder, from which it resumes, and is skipped once it has finished."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm

from sroie.items import write_items
from sroie.results import LESSONS, RECIPE, format_results
from veg_rl import InputError
from veg_rl.agent.rollout import calls_at
from veg_rl.agent.tools.zoom import overviews
from veg_rl.audit import Model, report, run_audit, run_survey
from veg_rl.audit.levels.search import first_crops
from veg_rl.audit.preflight.checks import example
from veg_rl.audit.runs.reporting import needs_for
from veg_rl.audit.store.needs import write_needs
from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.backends.hf.precision import fastest_dtype
from veg_rl.claims import Busy, Identity, Kind, claim, holding, locked
from veg_rl.data import load_samples
from veg_rl.files import (
    read_json,
    read_yaml,
    write_json,
    write_text,
)
from veg_rl.rewards.common.progress import TIMES
from veg_rl.rewards.recipe.stages import parse_settings, run_recipe
from veg_rl.rewards.teaching import teach

log = logging.getLogger("veg_rl.recipes")

_HERE = Path(__file__).parent
_RECEIPTS = Kind("run", "receipts.json", holding("items/items.json"))
_LESSONS_MODEL = "trained/lessons"
_SECTIONS = ("items", "teach", "train", "arms")


@dataclass(frozen=True)
class Stages:
    data: Path
    out: Path
    seed: int
    settings: dict[str, dict[str, Any]]
    short: bool
    audited: str  # the split

    @classmethod
    def of(cls, data: Path, out: Path, seed: int, config: Path | None, *, short: bool, dev: bool) -> Self:
        own, changes = read_yaml(_HERE / "settings.yaml"), read_yaml(config) if config else {}
        if bad := [key for key, value in changes.items() if key not in _SECTIONS or type(value) is not dict]:
            raise InputError(f"{config}: `{bad[0]}` is not one of the sections {', '.join(_SECTIONS)}")
        smaller = own["short"] if short else {}
        settings = {name: own[name] | smaller.get(name, {}) | changes.get(name, {}) for name in _SECTIONS}
        return cls(data, out, seed, settings, short, "dev" if dev else "test")

    def run(self) -> str:
        """A second process with the same command waits for the first run, and then takes other runs."""
        identity = Identity(seed=self.seed, items=self.settings["items"], audited=self.audited)
        with claim(self.out, _RECEIPTS, identity, wait=True):
            self.make_items()
            self.teach()
            if not self.short and not (self.out / "before").exists():
                self.store_features()
            self.train(RECIPE, 0)
        for arm, repeat in self.runs():
            if (arm, repeat) == (RECIPE, 0):  # it ran above, where another process may now be checking it
                continue
            with suppress(Busy), locked(self.folder(arm, repeat), "arm"):
                self.train(arm, repeat)
        with claim(self.out, _RECEIPTS, identity, wait=True):
            finished: dict[str, list[Path]] = {}
            for arm, repeat in self.runs():
                if (self.folder(arm, repeat) / "compare.json").exists():
                    finished.setdefault(arm, []).append(self.folder(arm, repeat))
            if not self.short:
                with_lessons = (run for run in finished[RECIPE] if (run / _LESSONS_MODEL).exists())
                trained = [run / "after" for own in finished.values() for run in own]
                self.add_needs([self.out / "before", *map(self.audit_lessons, with_lessons), *trained])
            results = format_results(self.out, finished)
            write_text(self.out / "results.txt", results + "\n")
        return results

    def runs(self) -> Iterator[tuple[str, int]]:
        """Seed by seed, so that a recipe that is cut short still compares every arm."""
        arms = {RECIPE: {"seeds": 1}} if self.short else self.settings["arms"]
        for repeat in range(max(arm["seeds"] for arm in arms.values())):
            yield from ((name, repeat) for name, arm in arms.items() if repeat < arm["seeds"])

    def folder(self, arm: str, repeat: int) -> Path:
        return (
            self.out
            if (arm, repeat) == (RECIPE, 0)
            else self.out / "arms" / arm / f"seed-{self.seed + repeat}"
        )

    def make_items(self) -> None:
        if not (self.out / "items" / "items.json").exists():
            log.info("Making items from the receipts in %s.", self.data)
            write_items(self.data, self.out / "items", self.seed, self.settings["items"])

    def teach(self) -> None:
        settings: dict[str, Any] = (
            self._shared | {"dialect": _HERE / "dialect.yaml", "seed": self.seed} | self.settings["teach"]
        )
        teach(data=self._items("teach"), out=self.out / "taught", **settings)

    def store_features(self) -> None:
        """Of every training page and band. Otherwise the first arm's CPU time would pay for all the arms'."""
        questions = {sample.question.photo: sample.question for sample in load_samples(self._items("train"))}
        with Model(self.out / "taught", **self._shared) as starter:
            dialect = starter.dialect()
            backend = starter.backend(dialect, example(dialect, next(iter(questions.values()))))
            assert isinstance(backend, TransformersBackend)
            for question in tqdm(questions.values(), desc="encoding", unit="page", mininterval=1):
                bands = [crop.box for crop in first_crops(dialect.call, question)]
                calls = (calls_at(dialect, question, [band]).calls[0] for band in bands)
                for view in (*overviews(dialect, question), *(view for call in calls for view in call.views)):
                    backend.features(view)

    def train(self, arm: str, repeat: int) -> None:
        """The usual recipe. It leaves `before/`, `survey/`, `trained/`, `after/` and `compare.json`."""
        folder = self.folder(arm, repeat)
        own = {name: value for name, value in self.settings["arms"][arm].items() if name != "seeds"}
        places = {
            "model_name_or_path": str(self.out / "taught"),
            "dataset_name": str(self._items("train")),
            "audit_dataset": str(self._items(self.audited)),
            "output_dir": str(folder / "trained"),
            "audit_dir": str(folder),
        }
        seeds = {"seed": self.seed + repeat, "audit_seed": self.seed}
        recipe, training, model = parse_settings(
            [], self._shared | self.settings["train"] | own | places | seeds
        )
        # These would come out the same, so they are copied, and their time is counted for this run too.
        self._borrow(self.out, folder, "before")
        if recipe.survey:
            self._borrow(self.out, folder, "survey")
        if recipe.survey and not any(name.startswith("lesson_") for name in own):
            self._borrow(self.folder(RECIPE, repeat), folder, _LESSONS_MODEL)
        run_recipe(recipe, training, model)

    def audit_lessons(self, run: Path) -> Path:
        """Audit the model as GRPO gets it, and return the audit's folder."""
        batch = self.settings["train"]["rollout_batch_size"]
        with Model(run / _LESSONS_MODEL, batch_size=batch, **self._shared) as model:
            run_audit(model, self._items(self.audited), run / LESSONS, levels="step", seed=self.seed)
        return run / LESSONS

    def add_needs(self, audits: list[Path]) -> None:
        """Adaptiveness needs a survey of the audited items. One survey, by the starter, serves every arm."""
        items, batch = load_samples(self._items(self.audited)), self.settings["train"]["rollout_batch_size"]
        with Model(self.out / "taught", batch_size=batch, **self._shared) as starter:
            depth = self.settings["train"]["survey_depth"]
            run_survey(starter, items, self.out / "needs", depth=depth, seed=self.seed)
        needs = needs_for(items, self.out / "needs")
        for folder in audits:
            write_needs(folder, needs)
            report(folder)

    def _borrow(self, lender: Path, folder: Path, name: str) -> None:
        if (folder / name).exists() or not (lender / "compare.json").exists() or not (lender / name).exists():
            return
        stage, times = Path(name).name, read_json(lender / TIMES)
        own = read_json(folder / TIMES) if (folder / TIMES).exists() else {}
        write_json(
            folder / TIMES, own | {key: times[key] for key in ("format_version", stage) if key in times}
        )
        shutil.copytree(lender / name, partial := folder / f"{name}.partial", dirs_exist_ok=True)
        partial.rename(folder / name)

    def _items(self, split: str) -> Path:
        return self.out / "items" / f"{split}.jsonl"

    @property
    def _shared(self) -> dict[str, Any]:
        """The tower is never trained, so every stage reads its features from one folder."""
        taught = self.out / "taught" / "teaching.json"
        dtype = read_json(taught)["model"]["dtype"] if taught.exists() else fastest_dtype()
        return {"dtype": dtype, "feature_dir": str(self.out / "features")}
