"""`veg-rl teach` on small real models: what gets a loss, and that a rollout then says just that."""

import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from launching import KILLED, alone, in_two
from PIL import Image
from pytest import approx
from scripted import MARK_BOX, call, make_samples, small_dialect, write_items

from veg_rl import BackendError, InputError
from veg_rl.agent.loading import REMEMBERED, load_dialect, remember_dialect
from veg_rl.agent.prompts import answer_slot, as_answers, conversation
from veg_rl.agent.rollout import rollout
from veg_rl.agent.tasks import run
from veg_rl.audit import AuditSettings
from veg_rl.audit.store.logs import Logged
from veg_rl.audit.store.recordings import Transcript
from veg_rl.audit.store.workload import Workload
from veg_rl.backends.checkpoint import Checkpoint
from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.data import load_samples
from veg_rl.images import Box, Grid, Size
from veg_rl.models.encoders import make_encoder
from veg_rl.rewards.teaching import teach
from veg_rl.rewards.teaching.lessons import Lesson, act_out, passages
from veg_rl.rewards.teaching.teachers import Teacher, crop_around
from veg_rl.settings.training import LessonConfig

FAMILIES = ["qwen3_vl", "qwen2_5_vl", "idefics3"]
FIXED = {"call_share": 1, "miss_share": 0, "direct_share": 1, "box_jitter": 0}
ONE_STEP = {
    "max_steps": 1,
    "optim": "sgd",
    "learning_rate": 1.0,
    "lr_scheduler_type": "constant",
    "warmup_steps": 0,
    "max_grad_norm": 0,
    "logging_steps": 1,
}


@pytest.fixture(scope="module")
def items(tmp_path_factory):
    return write_items(tmp_path_factory.mktemp("items"), ["uses"] * 4)


@pytest.fixture
def pupil(checkpoint, tmp_path):
    """A model that remembers a dialect with small images."""

    def pupil(family="qwen3_vl", name=None):
        folder = shutil.copytree(checkpoint(family), tmp_path / "pupil")
        remember_dialect(small_dialect(name or tiny.DIALECTS[family]), folder)
        return folder

    return pupil


def teacher(dialect, samples, **settings):
    return Teacher(dialect, Workload.load(samples, AuditSettings(), None, None), LessonConfig(**settings))


def lessons_of(dialect, sample, seed=0, **settings):
    return run(None, teacher(dialect, [sample], **settings).lessons(sample, random.Random(seed)))


def written(dialect, encoder, lesson, answer_weight=1):
    return list(passages(dialect, encoder, lesson, run(None, act_out(dialect, lesson)), answer_weight))


def taught_text(encoder, passage, weight=None):
    return encoder.decode(
        [passage.row.ids[at] for at, own in passage.weights.items() if weight in (None, own)]
    )


def weights(folder):
    return torch.nn.utils.parameters_to_vector(Checkpoint.find(folder).load_model("float32").parameters())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_that_has_learnt_its_lessons_rolls_out_their_very_tokens(pupil, sample, tmp_path, family):
    data, out = Path(sample.question.photo.path).with_name("items.jsonl"), tmp_path / "out"
    settings = {
        "max_steps": 90,
        "learning_rate": 1e-2,
        "gradient_accumulation_steps": 1,
        "save_strategy": "no",
    }
    teach(pupil(family, "plain"), data, out, **FIXED, **settings)
    dialect, (model, processor) = load_dialect(out / REMEMBERED), tiny.load(out)
    encoder = make_encoder(processor, dialect)
    for lesson in lessons_of(dialect, sample, **FIXED):
        path = run(
            TransformersBackend(model, encoder, 1), rollout(dialect, sample.question, 0, tool=lesson.tool)
        )
        assert path.answer == sample.answer and len(path.calls) == lesson.tool
        assert all(MARK_BOX.overlap(call.box) == 1 for call in path.calls)
        row = encoder.encode(conversation(dialect, sample.question, path, tool=lesson.tool))
        assert row == written(dialect, encoder, lesson)[0].row


def test_only_the_teachers_own_tokens_get_a_loss(checkpoint, sample):
    dialect = small_dialect()
    encoder = make_encoder(tiny.load(checkpoint())[1], dialect)
    miss, broken, hit = call((600, 600, 900, 900)), "<tool_call>oops</tool_call>", call()
    lesson = Lesson(
        sample.question, (miss, broken, hit), "A", "Ah. ", untaught=[0], readings={0: "B", 1: "C"}
    )
    whole, first, second = written(dialect, encoder, lesson, answer_weight=3)
    assert taught_text(encoder, whole) == f"{hit}<|im_end|>Ah. <answer>A</answer><|im_end|>"
    assert taught_text(encoder, whole, 3) == "A" and len(whole.row.views) == 3
    for seen, (reading, letter) in enumerate(((first, "B"), (second, "C"))):
        assert taught_text(encoder, reading).lstrip(">") == f"{letter}</answer><|im_end|>"
        assert len(reading.row.views) == seen + 1
    (long,) = written(dialect, encoder, Lesson(sample.question, answer="some long text"), answer_weight=3)
    light = [own for own in long.weights.values() if own != 1]
    assert sum(light) == approx(3) and taught_text(encoder, long, light[0]) == "some long text"
    # The probe scores that letter after exactly these tokens.
    slot = answer_slot(
        dialect, conversation(dialect, sample.question, run(None, act_out(dialect, lesson)).until(0))
    )
    context, tails = encoder.branch(slot, as_answers(dialect, *"ABCD"))
    assert first.row.ids[: len(context.ids) + len(tails[1])] == context.ids + tails[1]


@pytest.mark.parametrize("family", [*FAMILIES, "llava_next"])
@pytest.mark.parametrize("batch", [1, 4])
def test_the_update_is_that_of_plain_cross_entropy(pupil, items, tmp_path, family, batch):
    start, out = pupil(family), tmp_path / "out"
    layout = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 4 // batch}
    result = teach(start, items, out, **FIXED, **ONE_STEP, **layout)

    dialect, (model, processor) = load_dialect(start / REMEMBERED), tiny.load(start)
    encoder, losses = make_encoder(processor, dialect), []
    for lesson in (own for sample in load_samples(items) for own in lessons_of(dialect, sample, **FIXED)):
        for passage in written(dialect, encoder, lesson):
            inputs = encoder.token_inputs([passage.row], "right") | encoder.pixel_inputs(passage.row.views)
            logps = model(**inputs).logits[0].log_softmax(-1)
            losses += [-logps[at - 1, passage.row.ids[at]] for at in passage.weights]
    (loss := torch.stack(losses).mean()).backward()
    gradient = torch.cat(
        [(w.new_zeros(w.shape) if w.grad is None else w.grad).flatten() for w in model.parameters()]
    )
    assert result["losses"] == [approx(loss.item(), rel=1e-4)]
    assert (weights(start) - weights(out) - gradient).norm() < 1e-3 * gradient.norm()


def test_a_turn_with_reasoning_is_taught_as_the_chat_template_writes_it(checkpoint, sample):
    dialect, processor = small_dialect("qwen3.5"), tiny.load(checkpoint("qwen3_5"))[1]
    said = {"role": "assistant", "reasoning_content": "It is north.", "content": "<answer>A</answer>"}
    messages = [{"role": "user", "content": sample.question.text}, said]
    work = Workload(
        None,
        None,
        [sample],
        AuditSettings(),
        {sample.id: Transcript.of(Logged.of(messages).messages).about(sample)},
    )
    (lesson,) = run(
        None, Teacher(dialect, work, LessonConfig(direct_share=0)).lessons(sample, random.Random(0))
    )
    encoder = make_encoder(processor, dialect)
    ours = encoder.decode(written(dialect, encoder, lesson)[0].row.ids)
    theirs = processor.apply_chat_template(messages, tokenize=False)
    assert ours.rpartition("assistant\n")[2] == theirs.rpartition("assistant\n")[2].removesuffix("\n")


def test_the_shares_are_settings_and_a_miss_shows_no_answer(sample):
    dialect, shares = small_dialect(), {"call_share": 0.6, "miss_share": 0.5, "direct_share": 0.2}
    sample = replace(sample, answer_boxes=(MARK_BOX, Box(120, 120, 160, 160)))
    drawn = [lessons_of(dialect, sample, seed, **shares) for seed in range(600)]
    calling = [own[0] for own in drawn if own[0].turns]
    missing = [lesson for lesson in calling if lesson.untaught]
    assert len(calling) / 600 == approx(0.6, abs=0.06) and len(missing) / len(calling) == approx(
        0.5, abs=0.08
    )
    assert sum(len(own) == 2 for own in drawn) / 600 == approx(0.2, abs=0.05)
    for lesson in missing:
        miss, hit = run(None, act_out(dialect, lesson)).calls
        assert max(box.overlap(miss.box) for box in sample.answer_boxes) < 0.05
        assert MARK_BOX.overlap(hit.box) == 1 and lesson.readings == {0: "A", 1: "A"}
    assert not any(lessons_of(dialect, sample, seed, call_share=0)[0].turns for seed in range(20))


@pytest.mark.parametrize("name", ["plain", "qwen3-vl", "deepeyes", "pixel-reasoner", "mini-o3"])
def test_in_each_dialect_the_teachers_calls_show_the_box_and_vary(sample, name):
    dialect, crops = load_dialect(name), set()
    for seed in range(8):
        lesson = lessons_of(dialect, sample, seed, call_share=1, miss_share=0, min_crop=[0.5, 0.5])[0]
        path = run(None, act_out(dialect, lesson))
        assert path.answer == "A" and MARK_BOX.overlap(path.calls[0].box) == 1
        crops.add(path.calls[0].box)
    assert len(crops) > 4


@given(st.data())
def test_a_crop_holds_its_box_inside_the_image(data):
    size = Size(data.draw(st.integers(60, 3000)), data.draw(st.integers(60, 3000)))
    (x1, x2), (y1, y2) = (
        sorted(data.draw(st.sets(st.integers(0, side), min_size=2, max_size=2))) for side in size
    )
    share = st.floats(0, 1)
    config = LessonConfig(
        box_padding=data.draw(share),
        box_jitter=data.draw(share),
        min_crop=[data.draw(share), data.draw(share)],
    )
    grid = data.draw(st.none() | st.builds(Grid, st.integers(1, 8), st.integers(1, 8)))
    crop = crop_around(Box(x1, y1, x2, y2), size, grid, config, data.draw(st.randoms(use_true_random=False)))
    slack = 2 if grid else 0  # a grid's lines are rounded
    assert 0 <= crop.x1 <= x1 + slack and x2 - slack <= crop.x2 <= size.width
    assert 0 <= crop.y1 <= y1 + slack and y2 - slack <= crop.y2 <= size.height
    assert grid.around(crop, size) == crop if grid else crop.size.width > config.min_crop[0] * size.width - 1


def test_written_conversations_teach_what_the_boxes_did(veg_rl, pupil, items):
    start = pupil()
    flags = ["teach", "--model", start, "--data", items, "--call-share", 1, "--direct-share", 1]
    code, said, _ = veg_rl(*flags, "--out", "lessons", "--conversations", "--miss-share", 1)
    rows = [json.loads(line) for line in Path("lessons/tool.jsonl").read_text().splitlines()]
    assert (
        code == 0
        and "4 conversations in lessons/direct.jsonl" in said
        and not Path("lessons", REMEMBERED).exists()
    )
    assert [m.get("weight") for m in rows[0]["messages"] if m["role"] == "assistant"] == [0, 1, 1]
    assert (
        rows[0]["tools"] and json.dumps(rows[0]["messages"]).count("<image>") == len(rows[0]["images"]) == 3
    )
    assert (255, 0, 255) in {
        colour for _, colour in Image.open(Path("lessons", rows[0]["images"][2])).getcolors(9999)
    }
    assert veg_rl(*flags, "--out", "lessons", "--conversations")[0] == 2

    dialect = load_dialect(start / REMEMBERED)
    work = Workload.load(items, AuditSettings(), None, None, "lessons/tool.jsonl")
    lesson, *_ = run(None, Teacher(dialect, work, LessonConfig()).lessons(work.samples[0], random.Random(0)))
    assert list(lesson.turns) == [m["content"] for m in rows[0]["messages"] if m["role"] == "assistant"]
    assert lesson.readings == dict.fromkeys(range(3), "A")
    code, said, _ = veg_rl(
        *flags, "--out", "m", "--trajectories", "lessons/tool.jsonl", "--use-peft", "--json"
    )
    assert code == 0 and json.loads(said)["steps"] == 1


def test_the_audit_and_the_recipe_take_a_taught_adapter_as_it_is(veg_rl, checkpoint, items, tmp_path):
    from veg_rl.cli.recipe import main as recipe

    remember_dialect(small_dialect().with_settings(max_turn_tokens=80, max_tokens=200), tmp_path)
    flags = ["--model", checkpoint(), "--data", items, "--dialect", REMEMBERED, "--out", "m"]
    code, said, _ = veg_rl("teach", *flags, "--use-peft", "--max-steps", 2, "--lora-r", 4, "--max-calls", 2)
    assert code == 0 and "veg-rl audit --model m" in said
    assert json.loads(Path("m/adapter_config.json").read_text())["r"] == 4
    words = "--max_steps 1 --num_generations 2 --per_device_train_batch_size 2 "
    words += "--audit_levels step --max_pixels 256"
    words += f" --model_name_or_path m --dataset_name {items} --output_dir rl --report_to none"
    assert recipe(words.split()) == 0
    dialect = json.loads(Path("rl/after/run.json").read_text())["dialect"]
    assert dialect["limits"]["max_calls"] == 2 and dialect["images"]["overview"]["max_pixels"] == 256


def test_a_program_is_taught_only_in_the_sandbox(pupil, items, tmp_path, bubblewrap):
    start = pupil(name="thyme")
    with pytest.raises(InputError, match="--allow-code"):
        teach(start, items, tmp_path / "out")
    teach(start, items, tmp_path / "out", allow_code=True, conversations=True, limit=1, **FIXED)
    (row,) = map(json.loads, (tmp_path / "out/tool.jsonl").read_text().splitlines())
    assert len(row["images"]) == 2 and row["messages"][-1]["content"].endswith("</think>\n<answer>A</answer>")
    assert teach(start, items, tmp_path / "m", allow_code=True, limit=1, **FIXED)["steps"] == 1


@pytest.mark.parametrize("adapter", [False, True])
def test_a_damaged_image_gives_its_place_to_the_next_item(pupil, tmp_path, caplog, adapter):
    data, start = write_items(tmp_path / "data", ["uses"] * 4), pupil()
    damaged = tmp_path / "data/2.png"
    Image.open(damaged).save(damaged, "JPEG")  # half of which still opens
    damaged.write_bytes(damaged.read_bytes()[:2000])
    teach(start, data, tmp_path / "out", use_peft=adapter, logging_steps=1)
    logs = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"][0]
    assert logs["failed"] == 1 / 5 and "item 'item-2': cannot decode" in caplog.text


def test_lessons_that_cannot_be_said_stop_the_run(pupil, items, tmp_path):
    remember_dialect(small_dialect().with_settings(max_turn_tokens=2), start := pupil())
    with pytest.raises(BackendError, match=r"10 items in a row failed.*the dialect allows 2"):
        teach(start, items, tmp_path / "out")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--call-share 1.5", "`call_share` should be less than or equal to 1"),
        ("--no-such-flag 1", "unknown flag --no-such-flag"),
        ("--data bare.jsonl", "no item of bare.jsonl has `boxes`"),
        ("--data two.jsonl --max-calls 1", "two.jsonl, item 'item-0': each of its 2 `boxes` takes a call"),
        ("--out pupil", "but no teaching.json"),
        ("--config code.yaml", "a file cannot allow code to run"),
    ],
)
def test_bad_input_is_refused_by_name(veg_rl, pupil, tmp_path, flags, message):
    make_samples(tmp_path, ["uses"])
    row = json.loads(Path("items.jsonl").read_text())
    Path("bare.jsonl").write_text(json.dumps(row | {"boxes": []}))
    Path("two.jsonl").write_text(json.dumps(row | {"boxes": [MARK_BOX] * 2}))
    Path("code.yaml").write_text("allow-code: true")
    flags += "" if "--data" in flags else " --data items.jsonl"
    code, _, said = veg_rl("teach", "--model", pupil(), "--out", "m", *flags.split())
    assert code == 2 and message in said


def teaching(start, items, out, settings):
    teach(start, items, out, **settings)


def test_a_killed_run_resumes_to_the_same_weights_and_refuses_other_settings(pupil, items, tmp_path):
    start, whole, cut = pupil(), tmp_path / "whole", tmp_path / "cut"
    settings = {"use_peft": True, "max_steps": 5, "save_steps": 1, "gradient_accumulation_steps": 2}
    teach(start, items, whole, **settings)
    assert (
        alone(teaching, start, items, cut, settings, die_at=("veg_rl.rewards.common.saving", "_publish", 4))
        == KILLED
    )
    assert (cut / "checkpoint-3").exists() and not (cut / REMEMBERED).exists()
    with pytest.raises(InputError, match=r"differs in lessons\.call_share"):
        teach(start, items, cut, **settings, call_share=0.1)
    teach(start, items, cut, **settings)
    assert torch.allclose(weights(whole), weights(cut), atol=1e-6)


@pytest.mark.parametrize(("config", "adapter"), [("ddp", True), ("fsdp", False)])
def test_two_processes_teach_what_one_does(pupil, items, tmp_path, config, adapter):
    start, one, two = pupil(), tmp_path / "one", tmp_path / "two"
    settings = ONE_STEP | {"use_peft": adapter, "lora_dropout": 0, "save_strategy": "no"}
    halved = settings | {"gradient_accumulation_steps": 2, "use_cpu": True}
    assert in_two(config, teaching, start, items, two, halved, precision="no") == [0, 0]
    result = teach(start, items, one, **settings, gradient_accumulation_steps=4)
    assert json.loads((two / "trainer_state.json").read_text())["log_history"][0]["loss"] == approx(
        result["losses"][0], rel=1e-4
    )
    assert torch.allclose(weights(one), weights(two), atol=1e-4)
