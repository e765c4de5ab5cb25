"""Training with several tools and several images."""

import json
from dataclasses import replace

import pytest
import scholars
import training
from pytest import approx
from safetensors.torch import load_file
from scholars import AT_MARK, named, with_search
from scripted import call, make_samples, small_dialect, write_held_out
from training import RIGHT, USELESS, rolled_out, update

from veg_rl.agent.loading import REMEMBERED, remember_dialect
from veg_rl.agent.rollout import calls_at
from veg_rl.cli import recipe
from veg_rl.models.functions import Functions
from veg_rl.rewards.teaching import teach

TOOLS = [f"{name}={scholars.__file__}:{name}" for name in ("ocr", "search")]
SEARCH, READ = named("search", query="marks"), named("ocr", bbox_2d=AT_MARK)


@pytest.fixture
def build(checkpoint, sample, tmp_path, monkeypatch):
    def planted_gap(conversation):
        results = str([message.parts for message in conversation.messages if message.role == "tool"])
        return 0.6 if "a mark" in results else 0.4 if "rumour" in results else 0

    monkeypatch.setattr(training, "planted_gap", planted_gap)
    return training.builder(checkpoint, sample, tmp_path, monkeypatch)


def test_a_search_earns_its_dm_real_and_is_logged_apart(build):
    scripts = [[SEARCH, READ, RIGHT], [READ, SEARCH, RIGHT], [call(USELESS), RIGHT], [RIGHT]]
    trainer = build(scripts, dialect=with_search(small_dialect()), tools=TOOLS, full_probe_every=1)
    rolled_out(trainer)
    assert trainer._credit == [approx([0.4, 0.2]), approx([0.6, -0.05]), [-0.05], []]
    logged = {name: sum(own) / len(own) for name, own in trainer._metrics["train"].items()}
    expected = {"search/mean_dm_real": 0.2, "search/credit": 0.175, "search/calls": 0.5, "ocr/mean_veg": 0.4}
    expected |= {"mean_veg": (0.2 + 0.6 + 0) / 3, "scored": 1, "valid_format": 1}
    assert {name: logged[f"veg/{name}"] for name in expected} == approx(expected)
    assert "veg/search/mean_veg" not in logged


def test_with_no_veg_in_the_credit_a_search_earns_nothing_either(build):
    trainer = build([[SEARCH, RIGHT]] * 4, dialect=with_search(small_dialect()), tools=TOOLS, credit="no_veg")
    rolled_out(trainer)
    assert trainer._credit == [[-0.05]] * 4


def test_the_gradient_pass_sees_every_image_of_an_item(build, sample, tmp_path):
    scripts = [[call(AT_MARK, 1), RIGHT], [training.WRONG], [RIGHT], [training.WRONG]]
    gradients = []
    for other in make_samples(tmp_path / "more", ["uses"] * 3)[1:]:
        several = replace(sample, question=replace(sample.question, more_photos=(other.question.photo,)))
        gradients.append(update(build(scripts, samples=[several])))
    assert gradients[0].norm() > 1e-3 and not training.same(*gradients)


@pytest.mark.slow
def test_qwen3_5_learns_two_tools_and_then_trains_with_them(checkpoint, tmp_path):
    """Nothing is scripted but the lessons: in training, the model writes its own calls in XML."""
    (sample,), items = make_samples(tmp_path, ["uses"]), tmp_path / "items.jsonl"
    content = small_dialect("qwen3.5").with_settings(max_turn_tokens=128, max_calls=2).model_dump()
    content["prompts"]["tool"]["tools"] = ()  # their description would be most of the tokens
    remember_dialect(type(small_dialect()).model_validate(content), tmp_path)
    dialect = Functions(TOOLS[:1]).offered_in(small_dialect("qwen3.5"))
    messages = [{"role": "user", "content": "<image>"}]
    for tool, result in ((None, "<image>"), ("ocr", "a mark")):
        (turn,) = calls_at(dialect, sample.question, sample.boxes, tool=tool).turns
        messages += [{"role": "assistant", "content": turn.text}, {"role": "tool", "content": result}]
    messages.append({"role": "assistant", "content": RIGHT})
    (lessons := tmp_path / "lessons.jsonl").write_text(json.dumps({"id": sample.id, "messages": messages}))
    settings = {
        "dialect": tmp_path / REMEMBERED,
        "tools": TOOLS[:1],
        "gradient_accumulation_steps": 1,
        "direct_share": 0,
    }
    teach(
        checkpoint("qwen3_5"),
        items,
        tmp_path / "taught",
        trajectories=lessons,
        max_steps=80,
        learning_rate=0.02,
        **settings,
    )

    flags = f"--model_name_or_path {tmp_path}/taught --dataset_name {items} --max_steps 2"
    flags += f" --audit_dataset {write_held_out(tmp_path / 'held')}"
    flags += f" --output_dir {tmp_path}/veg --tool {TOOLS[0]} --logging_steps 1"
    flags += " --temperature 0.7 --learning_rate 1e-4"
    flags += " --num_generations 4 --per_device_train_batch_size 4 --audit_levels step --report_to none"
    assert recipe.main(flags.split()) == 0
    logs = json.loads((tmp_path / "veg" / "trainer_state.json").read_text())["log_history"][0]
    assert logs["veg/ocr/calls"] > 0 and logs["veg/image_zoom_in_tool/calls"] > 0
    after = json.loads((tmp_path / "veg" / "after" / "summary.json").read_text())["step"]["by_tool"]
    assert {name: own["scored"] for name, own in after.items()} == {"image_zoom_in_tool": 2, "ocr": 2}
    taught, trained = (load_file(tmp_path / name / "model.safetensors") for name in ("taught", "veg"))
    assert any(not trained[name].equal(taught[name]) for name in taught if "in_proj_qkv" in name)
