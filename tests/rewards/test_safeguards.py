"""Training loses nothing, and trains what was asked."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from pupils import build, lora, pupil, recipe_flags, saved_weights
from pytest import approx

from veg_rl import InputError
from veg_rl.backends.checkpoint import Checkpoint
from veg_rl.cli.recipe import main as recipe
from veg_rl.errors import BackendError
from veg_rl.rewards.common.flags import read_config
from veg_rl.rewards.recipe.stages import KINDS, parse_settings

SAVING = {
    "max_steps": 3,
    "save_strategy": "steps",
    "save_steps": 1,
    "save_total_limit": 1,
    "optim": "adamw_torch",
}


def test_a_step_whose_gradient_is_not_finite_is_skipped(tmp_path, caplog):
    trainer = build(pupil(), tmp_path, **SAVING, learning_rate=1e-3, max_grad_norm=1)
    spoilt = trainer.model.get_output_embeddings().weight
    spoilt.register_hook(lambda grad: grad * torch.nan if trainer.state.global_step == 1 else grad)
    trainer.train()
    assert all(weight.isfinite().all() for weight in saved_weights(tmp_path / "checkpoint-3").values())
    assert caplog.text.count("is skipped") == 1 and "Step 2 is skipped" in caplog.text

    spoilt.data[0, 0] = torch.inf
    with pytest.raises(BackendError, match="not finite"):
        trainer._save_checkpoint(trainer.model, None)
    assert saved_weights(tmp_path / "checkpoint-3")["lm_head.weight"].isfinite().all()


def test_a_weight_that_gets_no_gradient_is_an_error(tmp_path, capsys):
    trainer = build(pupil(), tmp_path / "one")
    trainer.model.get_decoder().register_parameter("forgotten", torch.nn.Parameter(torch.zeros(1)))
    with pytest.raises(InputError, match=r"get no gradient, such as .*forgotten"):
        trainer.train()
    assert (
        recipe(recipe_flags(pupil(), tmp_path / "two", "--use_peft --lora_target_modules q_proj lm_head"))
        == 2
    )
    assert "LoRA on `lm_head`" in capsys.readouterr().err and not (tmp_path / "two").exists()


def test_a_new_learning_rate_is_used_after_a_checkpoint(tmp_path):
    build(pupil(), tmp_path / "one", **SAVING | {"max_steps": 1}, learning_rate=1e-3).train()
    resumed = build(pupil(), tmp_path / "two", **SAVING, learning_rate=1e-5)
    resumed.train(resume_from_checkpoint=tmp_path / "one/checkpoint-1")
    assert [logs["learning_rate"] for logs in resumed.state.log_history[1:3]] == approx([1e-5, 1e-5])


@pytest.mark.parametrize(
    ("more", "cause"),
    [("--dataset_name other.jsonl", "given twice"), ("--audit_dataset {}", "that training has too")],
)
def test_two_sources_or_auditing_on_the_training_items_is_refused(tmp_path, capsys, more, cause):
    assert recipe(recipe_flags(pupil(), tmp_path, more.format(pupil() / "items.jsonl"))) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "before").exists()


def test_a_users_function_grades_the_audits_as_it_grades_training(tmp_path):
    (tmp_path / "mine.py").write_text("def lenient(completions, **_):\n    return [1] * len(completions)\n")
    more = f"--reward_funcs {tmp_path}/mine.py:lenient --correct_by lenient --max_steps 1 --audit_steps 1"
    assert recipe(recipe_flags(pupil(), tmp_path / "out", f"{more} --audit_share 0.5 --audit_limit 4")) == 0
    for folder in ("before", "after", "audits/step-1"):
        assert (
            json.loads((tmp_path / "out" / folder / "summary.json").read_text())["arms"]["tool"]["acc"] == 1
        )
    assert json.loads((tmp_path / "out/compare.json").read_text())["checks"]["accuracy"]["after"] == 1


def test_a_users_function_grades_the_survey_too(tmp_path):
    (tmp_path / "mine.py").write_text("def harsh(completions, **_):\n    return [0] * len(completions)\n")
    more = f"--reward_funcs {tmp_path}/mine.py:harsh --correct_by harsh --max_steps 1 --audit_limit 2"
    assert recipe(recipe_flags(pupil(), tmp_path, f"{more} --survey true --survey_items 8")) == 0
    summary = json.loads((tmp_path / "survey/summary.json").read_text())
    assert summary["accuracy"]["best_crop_raw"] == 0 and summary["needs"]["none"]["count"] == 0


def test_an_unsupported_trl_is_named_before_any_work(monkeypatch):
    from veg_rl.rewards import versions

    monkeypatch.setattr(versions, "version", {"transformers": "5.20", "trl": "1.30.0"}.get)
    with pytest.raises(InputError, match=r"under 1\.22"):
        versions.check_versions()


def test_other_trainers_adapters_are_read_whole_or_refused(tmp_path):
    build(pupil(), tmp_path, peft_config=lora()).save_model()
    for name in ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"):
        (tmp_path / name).unlink(missing_ok=True)
    assert Checkpoint.find(tmp_path).load_processor().image_processor
    (tmp_path / "non_lora_state_dict.bin").touch()
    with pytest.raises(InputError, match=r"non_lora_state_dict\.bin, apart from its adapter"):
        Checkpoint.find(tmp_path)

    old = Path(shutil.copytree(pupil(), tmp_path / "old"))
    (old / "preprocessor_config.json").write_text('{"image_processor_type": "Qwen2_5_VLImageProcessor"}')
    with pytest.raises(InputError, match=r"change `image_processor_type` to Qwen2VLImageProcessor$"):
        Checkpoint.find(old).load_processor()


def test_a_settings_file_means_what_the_same_flags_would(tmp_path):
    def parsed(text):
        (tmp_path / "settings.yaml").write_text(text)
        return parse_settings([], read_config(tmp_path / "settings.yaml", KINDS))

    own, training, model = parsed(
        "output_dir: ~/runs/x\nreward_funcs: mine.py:f\nsave_strategy: no\nmodel_name_or_path: 2.10\n"
    )
    assert (training.output_dir, training.save_strategy) == (str(Path.home() / "runs/x"), "no")
    assert (own.reward_funcs, model.model_name_or_path) == (["mine.py:f"], "2.10")
    for text, cause in [
        ("seed: 1\nseed: 2", "line 2: .*`seed` is given twice"),
        ("learning_rate:", "line 1: `learning_rate` is left empty"),
        ("learning_rate: null", "must have a value"),
    ]:
        with pytest.raises(InputError, match=cause):
            parsed(text)
