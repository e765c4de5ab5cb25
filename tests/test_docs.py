"""The manual's Python runs, its links lead somewhere, and it names every flag."""

import json
import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import pytest
from PIL import Image
from scouts import Scout, trained
from scripted import small_dialect, write_items

from veg_rl.agent.loading import load_dialect, remember_dialect
from veg_rl.cli.commands import _parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("page", "leaves"),
    [
        ("audit.md", "before/report.html"),
        ("survey.md", "survey/items.jsonl"),
        ("teaching.md", "taught/adapter_config.json"),
        ("training.md", "veg/config.json"),
    ],
)
def test_the_python_runs_on_the_documented_item(page, leaves, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (row,) = blocks("data.md", "json")[:1]
    Path("items.jsonl").write_text(row)
    Image.effect_noise((1600, 900), 64).save(json.loads(row)["image"])
    dialect = small_dialect().with_settings(max_turn_tokens=256 if page == "teaching.md" else 4)
    remember_dialect(dialect, shutil.copytree(checkpoint(), Path("model")))
    for snippet in blocks(page, "python"):
        exec(snippet, {"model": "model", "dialect": dialect})
    assert Path("runs", leaves).exists()


def commands(page, program="veg-rl"):
    """The words after the program's name, for each of its commands in the page's shell blocks."""
    text = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)).replace("\\\n", " ")
    return [shlex.split(line, comments=True) for line in re.findall(rf"\b(?:{program}) ([^&\n]*)", text)]


def test_every_command_parses():
    assert len([_parser().parse_args(words) for page in PAGES for words in commands(page)]) > 15


def test_the_audits_commands_run_on_a_small_model(veg_rl, checkpoint):
    remember_dialect(
        small_dialect().with_settings(max_turn_tokens=4), shutil.copytree(checkpoint(), Path("m"))
    )
    small = {"Qwen/Qwen3-VL-8B-Instruct": "m", "vstar": write_items(Path("data"), ["uses"] * 2)}
    for page in ("audit.md", "long-runs.md", "report.md", "survey.md"):
        for words in commands(ROOT / "docs" / page):
            code, _, said = veg_rl(*(small.get(word, word) for word in words))
            assert code == 0, said
    exec(*blocks("report.md", "python"), names := {})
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
    (tmp_path / "mine.yaml").write_text(*blocks("dialects.md", "yaml"))
    assert load_dialect(tmp_path / "mine.yaml").call.coordinates == 1000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = (page.parent / path if path else page).read_text(errors="replace")  # it may be a plot
        titles = re.findall(r"^#+ (.*)", target, re.MULTILINE)
        headings = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert not anchor or anchor in headings
