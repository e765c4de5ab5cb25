"""Each setting and each figure is declared once, and every `--help` is light."""

import re
import subprocess
import sys
from argparse import ArgumentParser
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

import pytest
from scripted import Planted, make_samples, small_dialect

from veg_rl import InputError
from veg_rl.audit import compare, format_comparison, format_spread, run_seeds
from veg_rl.audit.render.named_figures import FIGURES, NamedFigure
from veg_rl.cli.flags import RECIPE, Flags
from veg_rl.rewards.recipe.stages import KINDS, parse_settings
from veg_rl.settings.audit import ModelSettings
from veg_rl.settings.fields import Count, check_fields, declared, pick

ROOT = Path(__file__).parents[1]
SOURCE = "\n".join(path.read_text() for path in (ROOT / "veg_rl").rglob("*.py"))


@dataclass(kw_only=True)
class Extended(ModelSettings):
    retries: Annotated[Count, "Tries of one request."] = 3


def test_one_field_is_the_flag_the_key_the_default_the_help_and_the_check(tmp_path):
    own, parser = Flags({"the model": pick(Extended)}), ArgumentParser()
    own.add_to(parser)
    assert re.search(r"--retries N +Tries of one request. Default: 3.", parser.format_help())
    assert own.values(parser.parse_args(["--retries", "5"])) == {"retries": 5}
    (tmp_path / "a.yaml").write_text("retries: 7\ndevice: 0")
    assert own.read_file(tmp_path / "a.yaml") == {"retries": 7, "device": "0"}
    for bad in (0, 1.5, True, "many"):
        with pytest.raises(InputError, match=f"`retries` should be .*, not {bad!r}"):
            check_fields(Extended(retries=bad))


def test_one_entry_puts_a_figure_in_the_tables_of_seeds_and_of_runs(tmp_path, monkeypatch):
    monkeypatch.setitem(FIGURES, "harmful", NamedFigure("Harmful calls", "step.harmful"))
    items = make_samples(tmp_path / "items", ["uses", "misled"])
    options = {"dialect": small_dialect(), "levels": "step", "skip_check": True}
    spread = run_seeds(Planted(), items, tmp_path, [0, 1, 2], **options)
    many = compare(*(tmp_path / f"seed-{seed}" for seed in range(3)))
    for text in (format_spread(spread), format_comparison(many)):
        assert re.search(r"Harmful calls % +50\.0", text)


def test_the_call_limit_is_declared_twice_and_one_function_locks():
    assert len(re.findall(r"^ +max_calls: ", SOURCE, re.MULTILINE)) == 2  # a dialect's, and a user's change
    assert SOURCE.count("FileLock(") == 1


def test_the_recipes_help_has_all_our_flags_and_the_true_defaults_of_trls():
    ours = {name for kind in KINDS for name in declared(kind)}
    assert ours <= RECIPE.by_name.keys()
    _, training, model = parse_settings([], {})
    defaults = {own.name: getattr(each, own.name) for each in (training, model) for own in fields(each)}
    for name in RECIPE.by_name.keys() - ours:
        assert name in defaults
        if stated := re.search(r"Default: ([\d.e-]+)\.$", RECIPE.by_name[name].help):
            assert float(stated[1]) == defaults[name], name


@pytest.mark.parametrize(
    ("module", "words", "said"),
    [
        ("cli", "audit --help", "start with these"),
        ("cli", "teach --model m --data d --out o --load_in_8bit", "`load_in_8bit` is not supported"),
        ("cli.recipe", "--help", "the usual flags of TRL"),
        ("cli.recipe", "--repetition_penalty 1.1", "`repetition_penalty` is not supported"),
        ("cli.recipe", "--look_factor 12", "cross-entropy loss of the branches is gone"),
        ("cli.recipe", "--tools a=b.py:c", "give --tool once for each"),
        ("cli.recipe", "--config refused.yaml", "`min_p` is not supported"),
        ("cli.recipe", "--step_weight -1", "`step_weight` should be greater"),
    ],
)
def test_help_and_refusals_come_before_any_heavy_import(tmp_path, module, words, said):
    (tmp_path / "refused.yaml").write_text("min_p: 0.1")
    program = (
        f"import sys; from veg_rl.{module} import main\ntry: main(sys.argv[1:])\nfinally: print(*sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, *words.split()], capture_output=True, text=True, cwd=tmp_path
    )
    assert said in done.stdout + done.stderr and not {"torch", "numpy", "trl"} & {*done.stdout.split()}
