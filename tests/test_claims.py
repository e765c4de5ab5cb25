"""A folder holds one run. The same command resumes it, and anything that changes a result is refused."""

import json
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import pytest
import scouts
from pupils import build, lora, pupil, recipe_flags
from scripted import Planted, make_samples, small_dialect, write_items

from veg_rl import InputError
from veg_rl.agent.loading import remember_dialect
from veg_rl.audit import export, run_audit
from veg_rl.claims import Identity, Kind, claim, holding, locked
from veg_rl.cli import flags
from veg_rl.cli.recipe import main as recipe
from veg_rl.gating import evaluate_gate, train_gate
from veg_rl.models.functions import digest_of
from veg_rl.rewards.teaching import teach
from veg_rl.settings.fields import INCIDENTAL

TOOL = (
    'from helper import WORD\nLIMIT = {"most": 3}\n\n\ndef read(crop):\n    """Reads."""\n    return WORD\n'
)
WORK = Kind("run", "work.json", holding("result"))
FIXTURE = Path(__file__).parent / "fixtures/v1/training/recipe.json"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def audit(items, out, model=None, **options):
    options = {"dialect": small_dialect(), "levels": "step", "skip_check": True} | options
    return run_audit(model or Planted(), items, out, **options)


@pytest.fixture
def tool(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "helper.py").write_text('WORD = "north"\n')
    (tmp_path / "mine.py").write_text(TOOL)
    return [f"read={tmp_path}/mine.py:read"]


@pytest.fixture
def no_training(monkeypatch):
    """The folder is claimed, and gets a stand-in for the weights."""

    def stop(out):
        Path(out, "config.json").write_text("{}")
        raise KeyboardInterrupt

    monkeypatch.setattr(
        "veg_rl.rewards.teaching.course._train", lambda _, __, args, ___: stop(args.output_dir)
    )
    monkeypatch.setattr("veg_rl.rewards.recipe.stages._Run.announce", lambda run: stop(run.trained))


def test_a_new_setting_takes_one_edit_and_older_folders_still_resume(tmp_path):
    @dataclass
    class Old:
        size: Annotated[int, "Of a crop."] = 1

    @dataclass
    class New(Old):
        zoom: Annotated[float, "How far."] = 2.0
        threads: Annotated[int, "How many.", INCIDENTAL] = 1

    def run(settings):
        with claim(tmp_path, WORK, Identity.of(settings)):
            (tmp_path / "result").touch()

    run(Old())
    run(New(threads=8))
    with pytest.raises(InputError, match=r"differs in zoom \(2.0, then 3.0\)"):
        run(New(zoom=3.0))


def test_a_folder_has_one_writer_and_is_free_until_it_holds_work(tmp_path):
    with claim(tmp_path, WORK, Identity(a=1)), pytest.raises(InputError, match="another run is writing"):
        claim(tmp_path, WORK, Identity(a=1)).__enter__()
    with claim(tmp_path, WORK, Identity(a=2)):
        assert WORK.stored(tmp_path) == {"format_version": 1, "a": 2}


@pytest.mark.parametrize(("file", "old", "new"), [("mine.py", "3", "4"), ("helper.py", "north", "south")])
def test_an_audit_is_not_resumed_with_an_edited_tool(tool, tmp_path, file, old, new):
    run = partial(audit, make_samples(tmp_path / "items", ["uses"]), tmp_path / "run", tools=tool)
    assert run() == run()
    edit(tmp_path / file, old, new)
    with pytest.raises(InputError, match=r"differs in tools\.read"):
        run()


def test_values_that_are_bound_to_a_function_count():
    def make(limit):
        seen = []
        return lambda crop, scale=1: seen.append(crop) or limit

    first = digest_of(tool := make(1))
    tool("a cache fills")
    assert digest_of(tool) == first != digest_of(make(2))
    assert digest_of(partial(tool, scale=2)) != digest_of(partial(tool, scale=3))


def test_teaching_and_training_are_not_resumed_with_edited_code(tool, tmp_path, no_training, capsys):
    lessons = partial(teach, pupil(), pupil() / "items.jsonl", tmp_path / "taught", tools=tool)
    words = recipe_flags(pupil(), tmp_path / "trained", f"--reward_funcs {tmp_path}/mine.py:read")
    with pytest.raises(KeyboardInterrupt):
        lessons()
    assert recipe(words) == 130
    edit(tmp_path / "mine.py", "3", "4")
    with pytest.raises(InputError, match=r"differs in code\.read"):
        lessons()
    assert recipe(words) == 2 and "differs in code" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("adapter_config.json", '"lora_alpha": 8', '"lora_alpha": 64'),
        ("chat_template.jinja", "{%- if", " {%- if"),
    ],
)
def test_an_edited_checkpoint_is_another_model(tmp_path, file, old, new):
    build(pupil(), tmp_path / "adapter", peft_config=lora()).save_model()
    run = partial(run_audit, tmp_path / "adapter", pupil() / "items.jsonl", tmp_path / "run", limit=1)
    run(levels="policy", skip_check=True)
    edit(tmp_path / "adapter" / file, old, new)
    with pytest.raises(InputError, match=r"differs in model\.configuration"):
        run(levels="policy", skip_check=True)


def test_other_categories_are_other_items(tmp_path):
    audit(items := write_items(tmp_path, ["uses"]), tmp_path / "run")
    edit(items, '"boxes"', '"category": "signs", "boxes"')
    with pytest.raises(InputError, match=r"differs in items\.labels"):
        audit(items, tmp_path / "run")


def test_a_second_evaluation_is_refused_later_or_at_the_same_time(tmp_path):
    gate, items = scouts.trained(tmp_path), scouts.write_items(tmp_path / "new", scouts.MIX, first=1000)
    evaluate = partial(evaluate_gate, gate, scouts.Scout(), items, tmp_path / "out")
    with locked(tmp_path / "out", "progress"), pytest.raises(InputError, match="another run is writing"):
        evaluate()
    assert evaluate() == evaluate()
    with pytest.raises(InputError, match="holds another evaluation, which differs in items"):
        evaluate(limit=2)


def test_an_export_holds_one_source_and_no_stale_file(tmp_path, monkeypatch):
    items, out = make_samples(tmp_path / "items", ["uses", "knows"]), tmp_path / "figures"
    audit(items, tmp_path / "a")
    audit(items, tmp_path / "b", Planted(name="other"))
    out.mkdir()
    (out / "mine.tex").write_text("kept")
    written = export(tmp_path / "a", out)
    with pytest.raises(InputError, match="holds another export"):
        export(tmp_path / "b", out)
    monkeypatch.setattr("veg_rl.audit.runs.exports.all_tables", lambda _: [])
    fewer = export(tmp_path / "a", out)
    assert len(fewer) < len(written)
    assert {*out.glob("[!.]*")} == {*fewer, out / "mine.tex", out / "export.json"}


def test_checkpoints_of_two_trainings_make_no_gate(tmp_path):
    runs = [
        scouts.audited(tmp_path / name, scouts.MIX * 4, scouts.Scout(f"/{name}/checkpoint-100"), first=first)
        for name, first in (("expA", 0), ("expB", 100))
    ]
    with pytest.raises(InputError, match="differ in their model"):
        train_gate(runs, tmp_path / "gate")


@pytest.mark.parametrize(
    ("loss", "said"),
    [
        ({}, None),
        ({"stop_weight": 0}, r"training.stop_weight (0, then 1.0)"),
        ({"look_factor": 12}, "--resume_from_checkpoint"),
        ({"stop_weight": 0.5, "needless_call_weight": None}, "--resume_from_checkpoint"),
    ],
)
def test_a_version_1_training_resumes_unless_its_loss_is_gone(tmp_path, no_training, capsys, loss, said):
    words = recipe_flags(pupil(), tmp_path, "--survey false --max_steps 2 --save_steps 1")
    assert recipe(words) == 130
    now, then = (json.loads(path.read_text()) for path in (tmp_path / "recipe.json", FIXTURE))
    # The model and the items are made anew for each test, and TRL's own defaults change with its version.
    ours = {
        name: value
        for name, value in then["training"].items()
        if name in flags.RECIPE.by_name or name == "look_factor"
    }
    training = {
        name: now["training"].get(name)
        for name in then["training"].keys() | now["training"].keys() - flags.RECIPE.by_name.keys()
    }
    then |= {name: now[name] for name in ("model", "items", "dialect")} | {"training": training | ours | loss}
    (tmp_path / "recipe.json").write_text(json.dumps(then))
    (tmp_path / "checkpoint-1").mkdir()
    (tmp_path / "checkpoint-1/position.json").write_text("{}")
    assert recipe(words) == (2 if said else 130) and (said or "") in capsys.readouterr().err
    assert (tmp_path / "checkpoint-1").exists()


# Another value for each setting whose type alone does not give one.
OTHER = {
    "levels": "policy",
    "corruptions": "blank",
    "controls": "no_image",
    "crops": "gold",
    "shuffle_options": True,
    "coordinates": "100",
    "shard": "0/2",
    "dialect": "plain",
    "dtype": "bfloat16",
    "credit": "flat",
    "credit_to": "rollout",
    "credit_floor": -0.5,
    "min_crop": "0.3 0.3",
    "limit": 1,
    "max_steps": 1,
    "max_pixels": 512,
    "max_tokens": 400,
    "max_completion_length": 100,
    "num_generations": 2,
    "gradient_accumulation_steps": 2,
    "per_device_train_batch_size": 4,
    "survey": False,
    "choose_items": False,
}
# These need a server, a GPU or another setting, and have tests of their own. `out` names the folder itself.
ELSEWHERE = {"engine", "engine_args", "device", "judge_model", "seeds", "rival", "rival_weight", "correct_by"}
ELSEWHERE |= {"use_vllm", "bf16", "model", "model_name_or_path", "gate", "out", "output_dir", "conversations"}
ELSEWHERE |= {"load_in_4bit", "dataset_weights", "metric_for_best_model", "metric"}
THEIR_INCIDENTAL = {"save_steps", "save_total_limit", "report_to"}  # TRL's fields cannot carry our marks


def other_value(setting):
    if setting.name in OTHER:
        return OTHER[setting.name]
    return {bool: True, int: 5, float: 0.03}.get(setting._type)


@pytest.mark.parametrize("command", ["audit", "survey", "teach", "recipe", "gate eval"])
def test_each_setting_refuses_a_rerun_unless_it_is_marked(veg_rl, checkpoint, no_training, capsys, command):
    remember_dialect(
        small_dialect().with_settings(max_turn_tokens=2), shutil.copytree(checkpoint(), Path("m"))
    )
    items = write_items(Path("data"), ["uses"] * 2)
    words = [*command.split(), "--model", "m", "--data", items, "--out", "out"]
    if command == "gate eval":
        words += ["--gate", scouts.trained(Path("fitted"))]
    own = {"recipe": flags.RECIPE, "gate eval": flags.GATE_EVAL}.get(command) or getattr(
        flags, command.upper()
    )

    def rerun(*more):
        if command == "recipe":
            code = recipe([*recipe_flags(pupil(), "out"), *more])
            return code, capsys.readouterr().err
        return veg_rl(*words, *more)[::2]

    assert (first := rerun()[0]) in (0, 130)
    tried = 0
    for name, setting in own.by_name.items():
        counts = setting.counts and name not in THEIR_INCIDENTAL
        incidental = INCIDENTAL in setting.hint.__metadata__ or name in THEIR_INCIDENTAL
        value = None if name in ELSEWHERE or (name, command) == ("survey", "audit") else other_value(setting)
        if value is None or not (counts or incidental or name == "dialect"):
            assert name in ELSEWHERE or not counts, f"{name} counts, and no other value is known for it"
            continue
        flag = f"--{name.replace('_', '-')}"
        code, said = rerun(flag, *([] if value is True else str(value).split()))
        if incidental:
            assert code == first or "does not apply" in said, (name, said)
        else:
            assert code == 2 and "holds another" in said, (name, said)
        tried += 1
    assert tried > 10
