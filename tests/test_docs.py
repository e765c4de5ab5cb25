"""The manual's commands and Python run, its links lead somewhere, and the flags that it names exist."""

import json
import re
import shutil
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import pytest
from manual import ROOT, blocks, commands
from PIL import Image
from scouts import Scout, trained
from scripted import small_dialect, write_items
from trl import GRPOConfig, ModelConfig

from veg_rl.agent.loading import load_dialect, remember_dialect
from veg_rl.cli.commands import _parser

OF_OTHER_PROGRAMS = {"enable_prompt_tokens_details", "enable_scale_out"}  # vLLM's
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    ("page", "block", "leaves"),
    [
        ("audit.md", slice(None), "before/report.html"),
        ("training.md", slice(0, 1), "survey/items.jsonl"),
        ("training.md", slice(1, 2), "taught/adapter_config.json"),
        ("training.md", slice(2, None), "veg/config.json"),
    ],
)
def test_the_python_runs_on_the_documented_item(page, block, leaves, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (row,) = blocks("data.md", "json")[:1]
    Path("items.jsonl").write_text(row)
    Image.effect_noise((1600, 900), 64).save(json.loads(row)["image"])
    dialect = small_dialect().with_settings(max_turn_tokens=256 if "taught" in leaves else 4)
    remember_dialect(dialect, shutil.copytree(checkpoint(), Path("model")))
    for snippet in blocks(page, "python")[block]:
        exec(snippet, {"model": "model", "dialect": dialect})
    assert Path("runs", leaves).exists()


def test_every_command_parses():
    assert len([_parser().parse_args(words) for page in PAGES for words in commands(page)]) > 15


def test_the_audits_commands_run_on_a_small_model(veg_rl, checkpoint):
    remember_dialect(
        small_dialect().with_settings(max_turn_tokens=4), shutil.copytree(checkpoint(), Path("m"))
    )
    small = {"Qwen/Qwen3-VL-8B-Instruct": "m", "vstar": write_items(Path("data"), ["uses"] * 2)}
    for words in (
        commands("audit.md") + commands("reports.md", "The report") + commands("training.md", "The survey")
    ):
        code, _, said = veg_rl(*(small.get(word, word) for word in words))
        assert code == 0, said
    exec(*blocks("reports.md", "python", "Exports"), names := {})
    assert len(names["items"]) == 2 and Path("runs/whole/report.html").exists()


def test_the_public_names_are_the_documented_ones():
    documented = {}
    for module, row in re.findall(
        r"^\| `(veg_rl\S*)` \|(.*?)\|", (ROOT / "docs/python.md").read_text(), re.M
    ):
        documented.setdefault(module, set()).update(re.findall(r"`(\w+)`", row))
    for name, names in documented.items():
        module = import_module(name)
        assert set(getattr(module, "__all__", names)) == names and names <= set(dir(module))
    packages = [path for path in (ROOT / "veg_rl").rglob("__init__.py") if "__all__" in path.read_text()]
    assert {".".join(path.parent.relative_to(ROOT).parts) for path in packages} - {
        "veg_rl.cli"
    } <= documented.keys()


def test_the_gates_python_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    trained(Path("runs"))
    Image.new("RGB", (200, 200)).save("street.jpg")
    monkeypatch.setattr("scouts.belief", lambda *_: {"A": 0.015, "B": 0.985})
    exec(*blocks("gate.md", "python"), {"model": Scout()})
    assert capsys.readouterr().out.startswith("B ")


def test_the_documented_dialect_loads(tmp_path):
    (tmp_path / "mine.yaml").write_text(blocks("dialects.md", "yaml")[0])
    assert load_dialect(tmp_path / "mine.yaml").call.coordinates == 1000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = (page.parent / path if path else page).read_text(errors="replace")  # it may be a plot
        titles = re.findall(r"^#+ (.*)", target, re.MULTILINE)
        headings = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert not anchor or anchor in headings


@pytest.mark.parametrize("page", PAGES[2:], ids=lambda page: page.name)
def test_every_flag_that_the_manual_names_exists(page):
    source = [
        *(ROOT / "veg_rl").rglob("*.py"),
        *(ROOT / "recipes").glob("*.py"),
        *(ROOT / "benchmarks").glob("*.py"),
    ]
    known = set(
        re.findall(r"\w+", "".join(path.read_text() for path in source).replace("--", " ").replace("-", "_"))
    )
    known |= {own.name for kind in (GRPOConfig, ModelConfig) for own in fields(kind)} | OF_OTHER_PROGRAMS
    named = {
        flag.replace("-", "_").removeprefix("no_") for flag in re.findall(r"`--([\w-]+)", page.read_text())
    }
    assert named - known == set()
