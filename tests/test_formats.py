"""What an earlier version stored opens whole. The files in fixtures/ are never made again; add to them."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from PIL import Image
from pytest import approx
from scouts import Scout
from scripted import OPTIONS, Planted

from veg_rl import InputError
from veg_rl.agent import load_dialect
from veg_rl.audit import AuditSettings, compare, format_summary, records_frame, report, run_audit
from veg_rl.gating import Gate, GatedAgent


@pytest.fixture(params=sorted((Path(__file__).parent / "fixtures").iterdir()), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def leaves(content, path=""):
    if not isinstance(content, dict | list):
        return {path: content}
    parts = content.items() if isinstance(content, dict) else enumerate(content)
    return {name: leaf for key, part in parts for name, leaf in leaves(part, f"{path}.{key}").items()}


def holds(new, old):
    """Every old value is still there. New keys may have come."""
    new, old = leaves(new), leaves(old)
    return {path: new.get(path, "gone") for path in old} == approx(old)


def test_a_run_gives_its_figures_again(stored, caplog):
    old = json.loads((stored / "run" / "summary.json").read_text())
    new = report(stored / "run", image_root=stored / "items")
    for was, now in (("are left out", "is left out"), ("tries them", "tries failed items")):
        old["warnings"][0] = old["warnings"][0].replace(was, now)
    assert new["warnings"].pop(1).startswith("With the failed items") and holds(new, old)
    assert "are gone" not in caplog.text
    assert compare(stored / "run", stored / "run")["n"] == 4 and len(records_frame(stored / "run")) == 5


def test_a_stored_summary_can_still_be_printed(stored):
    text = format_summary(json.loads((stored / "run" / "summary.json").read_text()), sweep=True)
    assert "Items: 4." in text and "Group shares at other thresholds" in text


def test_a_run_resumes_in_its_stored_dialect(stored):
    model, settings = Planted(), AuditSettings(corruptions="random_crop,noise")
    items, dialect = stored / "items" / "items.jsonl", stored / "dialect.yaml"
    assert (
        run_audit(model, items, stored / "run", settings, dialect=dialect, max_calls=3, skip_check=True)["n"]
        == 5
    )
    assert {Path(r.conversation.views[0].photo.path).name for r in model.requests} == {"4.png"}


def test_a_dialect_loses_nothing(stored):
    old = yaml.safe_load((stored / "dialect.yaml").read_text())
    assert holds(load_dialect(stored / "dialect.yaml").model_dump(mode="json"), old)


def test_a_gate_loses_nothing_and_still_stops_a_sure_model(stored, monkeypatch):
    gate = Gate.load(stored / "gate")
    assert holds(gate.model_dump(mode="json"), json.loads((stored / "gate" / "gate.json").read_text()))
    Image.new("RGB", (200, 200)).save(stored / "street.jpg")
    monkeypatch.setattr("scouts.belief", lambda *_: {"A": 0.015, "B": 0.985})
    with GatedAgent(gate, Scout()) as agent:
        response = agent.ask(stored / "street.jpg", "Which way?", OPTIONS[:2])
    assert (response.answer, response.stopped) == ("B", True)


@pytest.mark.parametrize(
    ("name", "load"),
    [("run/run.json", report), ("gate/gate.json", Gate.load), ("dialect.yaml", load_dialect)],
)
def test_a_newer_version_is_refused_by_name(stored, name, load):
    path = stored / name
    path.write_text(json.dumps(yaml.safe_load(path.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match=rf"{path.name} has format version 99; .* upgrade"):
        load(stored / Path(name).parts[0])
