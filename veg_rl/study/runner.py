"""Run the recipe for each arm and seed. Several workers may share one folder."""

import logging
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from veg_rl.claims import Busy, locked
from veg_rl.errors import InputError
from veg_rl.files import check_writable
from veg_rl.study.plan import Plan
from veg_rl.study.results import report_study

log = logging.getLogger(__name__)


def run_study(
    plan: Plan, arms: Collection[str] | None = None, prepare: Callable[[], None] | None = None
) -> dict[str, Any] | None:
    """Make the runs that are missing, of all arms or of some, and return the results on the main process.

    `prepare` makes the model or the data. One worker at a time calls it, after the settings are checked.
    """
    from veg_rl.rewards.recipe.stages import run_recipe

    if unknown := [arm for arm in arms or () if arm not in plan.arms]:
        raise InputError(f"there is no arm {unknown[0]}; the arms are {', '.join(plan.arms)}")
    check_writable(plan.output_dir)
    for arm in plan.arms:  # check every arm's settings before any training starts
        _, training, _ = plan.settings_of(arm, plan.seeds[0])
    main = training.process_index == 0
    with training.main_process_first(local=False):
        if main:
            with plan.claimed():
                if prepare:
                    prepare()

    # Seed by seed, so that a study that is cut short still compares every arm.
    for seed in plan.seeds:
        for arm in (name for name in plan.arms if name in (arms or plan.arms)):
            with _taking(plan, arm, seed, main=main) as taken:
                if taken:
                    log.info("Arm %s, seed %d.", arm, seed)
                    run_recipe(*plan.settings_of(arm, seed))
    if not main:
        return None
    with locked(plan.output_dir, "plan", wait=True):
        return report_study(plan.output_dir)


@contextmanager
def _taking(plan: Plan, arm: str, seed: int, *, main: bool) -> Iterator[bool]:
    """Whether this worker makes the run. Its main process decides for the others."""
    from accelerate.utils import broadcast_object_list

    with ExitStack() as held:
        taken = False
        if main:
            try:
                held.enter_context(locked(plan.folder(arm, seed), "arm"))
                taken = not plan.finished(arm, seed)
            except Busy:
                log.info("Another worker has arm %s, seed %d.", arm, seed)
        if taken:
            _borrow_starters_audit(plan, arm, seed)
        yield broadcast_object_list([taken])[0]


def _borrow_starters_audit(plan: Plan, arm: str, seed: int) -> None:
    """Copy another arm's starter audit. The recipe refuses it if the model, items or settings differ."""
    before = plan.folder(arm, seed) / "before"
    lender = next((other for other in plan.arms if plan.finished(other, seed)), None)
    if lender and not before.exists():
        partial = before.with_suffix(".partial")
        shutil.copytree(plan.folder(lender, seed) / "before", partial, dirs_exist_ok=True)
        partial.rename(before)
