"""A run that is cut short and resumed ends on the very weights of one that was not."""

import pytest
from filelock import FileLock
from launching import KILLED, alone
from pupils import build, identical, lora, pupil, recipe_flags, saved_weights

from veg_rl import InputError
from veg_rl.cli.recipe import main as recipe
from veg_rl.rewards.common.saving import checkpoints

ADAM = {"optim": "adamw_torch", "learning_rate": 1e-3, "lr_scheduler_type": "linear"}
EVERY_STEP = ADAM | {"save_strategy": "steps", "save_steps": 1}


def steps(folder):
    return [int(path.name.removeprefix("checkpoint-")) for path in checkpoints(folder)]


def test_the_same_command_after_kill_9_at_any_stage_ends_on_the_same_weights(tmp_path):
    more = "--max_steps 5 --save_steps 1 --save_total_limit 1 --per_device_train_batch_size 12"
    unbroken, broken = (recipe_flags(pupil(), tmp_path / name, more) for name in ("unbroken", "broken"))
    assert alone(recipe, unbroken) == 0
    for moment, left in [
        (("transformers:Trainer", "_save_rng_state", 2), [1]),  # the second checkpoint is half written
        (("pathlib:Path", "rename", 2), [1, 2]),  # it is whole, and the first is about to go
        (("accelerate:Accelerator", "backward", 2), [3]),  # inside a step, in the second epoch
        (("veg_rl.rewards.common.saving", "remember_dialect", 3), [5]),  # the final model is half written
    ]:
        assert alone(recipe, broken, die_at=moment) == KILLED
        assert steps(tmp_path / "broken") == left
    assert alone(recipe, broken, die_at=("accelerate:Accelerator", "backward", 1)) == 0  # no step is left
    assert identical(saved_weights(tmp_path / "broken"), saved_weights(tmp_path / "unbroken"))
    assert not identical(saved_weights(tmp_path / "broken"), saved_weights(pupil()))
    assert (tmp_path / "broken/compare.json").exists()


@pytest.mark.parametrize(
    ("family", "settings", "saved"),
    [
        # Its files name the weights otherwise than the model in memory does.
        ("qwen2_5_vl", {"max_steps": 2}, [1, 2]),
        ("qwen3_vl", {"max_steps": 2, "peft_config": lora(lora_dropout=0.3), "beta": 0.1}, [1, 2]),
        # One generation serves four steps.
        (
            "qwen3_vl",
            {
                "max_steps": 7,
                "per_device_train_batch_size": 4,
                "steps_per_generation": 2,
                "num_iterations": 2,
            },
            [4],
        ),
        # An epoch has two batches, so its only step is short.
        ("qwen3_vl", {"max_steps": 2, "gradient_accumulation_steps": 3, "steps_per_generation": 2}, [1, 2]),
    ],
    ids=["qwen2.5-vl", "lora", "long generations", "short steps"],
)
def test_a_trainer_resumes_exactly(family, settings, saved, tmp_path):
    unbroken = build(pupil(family), tmp_path / "unbroken", **EVERY_STEP | settings)
    unbroken.train()
    assert steps(tmp_path / "unbroken") == saved
    resumed = build(pupil(family), tmp_path / "resumed", **EVERY_STEP | settings)
    start = {name: weight.clone() for name, weight in resumed.model.state_dict().items()}
    resumed.train(resume_from_checkpoint=checkpoints(tmp_path / "unbroken")[0])
    assert identical(resumed.model.state_dict(), unbroken.model.state_dict())
    assert not identical(resumed.model.state_dict(), start)


def test_a_checkpoint_without_an_optimizer_is_not_resumed_from(tmp_path):
    trainer = build(pupil(), tmp_path, **EVERY_STEP, save_only_model=True)
    trainer.train()
    with pytest.raises(InputError, match="holds no checkpoint"):
        trainer.train(resume_from_checkpoint=True)
    with pytest.raises(InputError, match="with an optimizer"):
        trainer.train(resume_from_checkpoint=tmp_path / "checkpoint-1")


def test_a_folder_in_use_or_with_anothers_checkpoint_is_refused(tmp_path, capsys):
    flags = recipe_flags(pupil(), tmp_path)
    capsys.readouterr()
    with FileLock(tmp_path / ".recipe.lock"):
        assert recipe(flags) == 2
    (tmp_path / "checkpoint-7").mkdir()
    assert recipe(flags) == 2
    busy, foreign = capsys.readouterr().err.splitlines()
    assert "another run is writing" in busy and "but no recipe.json" in foreign


def test_settings_may_change_until_there_are_weights(tmp_path, monkeypatch, capsys):
    def out_of_memory(*_, **__):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("veg_rl.rewards.recipe.stages.VegTrainer", out_of_memory)
        recipe(recipe_flags(pupil(), tmp_path, "--max_steps 1 --per_device_train_batch_size 8"))
    audited = (tmp_path / "before/records.jsonl").read_bytes()
    assert recipe(recipe_flags(pupil(), tmp_path, "--max_steps 1 --per_device_train_batch_size 4")) == 0
    assert (tmp_path / "before/records.jsonl").read_bytes() == audited
    assert recipe(recipe_flags(pupil(), tmp_path, "--max_steps 1 --per_device_train_batch_size 8")) == 2
    assert "per_device_train_batch_size (4, then 8)" in capsys.readouterr().err
