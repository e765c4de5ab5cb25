"""The plug-in in the real verl, against `VegTrainer`. `make test-verl` runs these in verl's environment."""

import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
import verl_cases
from verl_cases import CASES, SEED

from veg_rl import BackendError, InputError
from veg_rl.agent.loading import REMEMBERED, load_dialect
from veg_rl.data import load_samples
from veg_rl.rewards.verl.items import read_item, write_items

pytestmark = pytest.mark.verl


@pytest.fixture(scope="module")
def real_verl():
    import real_verl

    return real_verl


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    """A folder for each case, with its items and `VegTrainer`'s batch. The starter is kept between runs."""
    out = tmp_path_factory.mktemp("cases")
    python = os.environ["VEG_RL_TRAINER_PYTHON"]
    subprocess.run([python, verl_cases.__file__, Path(sys.prefix) / "demo", out], check=True)
    return out


@pytest.fixture
def start(real_verl, references, monkeypatch, tmp_path):
    """Starts verl's trainer on a case, from the recipe and from the files that `to-verl` writes."""

    def start(name, *overrides):
        case, items = CASES[name], references / name / "items.jsonl"
        reference = torch.load(references / name / "batch.pt")
        model, samples = Path(reference["model"]), load_samples(items)
        with monkeypatch.context() as patch:  # the validation step is compared on the same items
            patch.setattr("veg_rl.rewards.verl.items.check_held_out", lambda *_: None)
            write_items(items, tmp_path, held_out=items)
        ours = {"dialect": None, "max_calls": None, "max_pixels": None, "full_probe_every": 1}
        config = real_verl.compose(
            *(f"++algorithm.veg.{key}={as_override(value)}" for key, value in ours.items()),
            *(
                f"++algorithm.veg.{key}={as_override(value)}"
                for key, value in case.get("settings", {}).items()
            ),
            f"algorithm.norm_adv_by_std_in_grpo={case.get('scale', True)}",
            f"actor_rollout_ref.model.path='{model}'",
            f"actor_rollout_ref.rollout.n={verl_cases.siblings(case)}",
            f"actor_rollout_ref.rollout.seed={SEED}",
            f"data.train_files={tmp_path}/train.parquet",
            f"data.val_files={tmp_path}/held_out.parquet",
            f"data.train_batch_size={len(samples)}",
            "data.max_response_length=2048",
            "data.dataloader_num_workers=0",
            f"trainer.default_local_dir={tmp_path}/run",
            *overrides,
        )
        lines = verl_cases.lines_by_seed(case, load_dialect(model / REMEMBERED), samples)
        engine = real_verl.Engine(model, lines)
        trainer, queue = real_verl.start(monkeypatch, config, engine)
        return SimpleNamespace(trainer=trainer, queue=queue, engine=engine, **reference)

    return start


def as_override(value):
    return "null" if value is None else repr(value)


def rows_of(run, batch):
    rows = (
        run.queue.fields[k] for k, tag in zip(batch.keys, batch.tags, strict=True) if "is_padding" not in tag
    )
    return {(read_item(row)[0].id, row["session_id"]): row for row in rows}


def test_verls_own_command_composes_the_recipe_and_finds_the_plug_in(real_verl):
    """In a new process, which imports nothing of ours but through verl's entry points."""
    program = """
import runpy
from verl.experimental.agent_loop.agent_loop import _agent_loop_registry
from verl.trainer.ppo.core_algos import get_adv_estimator_fn
from verl.trainer.ppo.v1 import get_trainer_cls
print(_agent_loop_registry["veg"], get_adv_estimator_fn("veg").__module__, get_trainer_cls("veg"))
runpy.run_module("verl.trainer.main_ppo", run_name="__main__", alter_sys=True)
"""
    flags = ["--config-path", real_verl.RECIPES, "--config-name", "qwen2.5-vl-7b-8gpu.yaml", "--cfg", "job"]
    said = subprocess.run([sys.executable, "-c", program, *flags], check=True, capture_output=True, text=True)
    for expected in ("plugin.VegAgentLoop", "rewards.verl.advantages", "VegPPOTrainer", "trainer_mode: veg"):
        assert expected in said.stdout


def test_the_recipe_passes_verls_checks_and_ours(real_verl):
    from verl.trainer.ppo.utils import need_critic, need_reference_policy
    from verl.utils.config import omega_conf_to_dataclass, validate_config

    from veg_rl.rewards.verl.settings import Settings

    config = real_verl.compose()
    validate_config(config, need_reference_policy(config), need_critic(config))
    rollout = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    longest = rollout.prompt_length + rollout.response_length
    assert longest <= config.actor_rollout_ref.actor.ppo_max_token_len_per_gpu < rollout.max_model_len
    assert Settings.checked(config).dialect_for(config.actor_rollout_ref.model.path).limits.max_calls == 6


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("trainer.v1.trainer_mode=sync", "trainer_mode must be veg"),
        ("trainer.use_v1=false", "use_v1 must be True"),
        ("algorithm.adv_estimator=grpo", "adv_estimator must be veg"),
        ("actor_rollout_ref.rollout.name=sglang", "must be vllm"),
        ("actor_rollout_ref.rollout.logprobs_mode=processed_logprobs", "must be raw_logprobs"),
        ("algorithm.use_kl_in_reward=true", "use_kl_loss"),
        ("algorithm.rollout_correction.rollout_rs=token_k1", "changes the mask"),
        ("algorithm.rollout_correction.rollout_is=token actor_rollout_ref.rollout.temperature=0.7", "needs"),
        ("actor_rollout_ref.actor.policy_loss.loss_mode=geo_mean", "blur"),
        ("reward.custom_reward_function.path=mine.py", "grades its own"),
        ("+algorithm.veg.stop_weight=0.5", "only VegTrainer"),
    ],
)
def test_what_would_give_a_wrong_reward_is_refused_before_the_model_is_found(real_verl, overrides, cause):
    with pytest.raises(InputError, match=cause):
        real_verl.get_trainer_cls("veg")(real_verl.compose(*overrides.split()))


@pytest.mark.parametrize("name", CASES)
def test_a_batch_is_what_veg_trainer_makes_of_it(real_verl, start, name):
    run = start(name)
    batch, metrics = real_verl.step(run.trainer)
    rows = rows_of(run, batch)
    assert rows.keys() == run.rollouts.keys() and len(batch) > len(rows)  # verl has padded the batch
    for key, expected in run.rollouts.items():
        found = rows[key] | dict(rows[key]["multi_modal_inputs"])
        for field in ("prompts", "responses", "response_mask", "image_grid_thw"):
            assert found[field].tolist() == expected[field].tolist(), (key, field)
        torch.testing.assert_close(found["pixel_values"], expected["pixel_values"])
        torch.testing.assert_close(found["advantages"], expected["advantages"], atol=1e-4, rtol=1e-4)
    figures = {name: fmean(values) for name, values in run.figures.items()}
    assert {name: metrics[name] for name in metrics if "veg/" in name} == pytest.approx(figures, abs=1e-4)
    assert figures["veg/credit"] and figures["veg/calls"] > 0.5 and 0 < figures["veg/accuracy"] < 1
    if name == "starter":
        assert figures["veg/earned"] > 0 > figures["veg/penalties"]
        assert max(len(row["advantages"][row["response_mask"] > 0].unique()) for row in rows.values()) > 2


@pytest.mark.parametrize("name", ["starter", "deepeyes"])
def test_the_actors_inputs_give_the_log_probabilities_that_were_sampled(real_verl, start, name):
    """With the positions and pixels that verl made of the rollout."""
    run = start(name, "data.train_batch_size=1")
    for row in rows_of(run, real_verl.step(run.trainer)[0]).values():
        images = {key: row["multi_modal_inputs"][key] for key in ("pixel_values", "image_grid_thw")}
        output = run.engine.model(row["input_ids"][None], position_ids=row["position_ids"][:, None], **images)
        scores = output.logits[0, len(row["prompts"]) - 1 : -1].log_softmax(-1)
        sampled = row["response_mask"].bool()
        found = scores.gather(1, row["responses"][:, None])[sampled, 0]
        torch.testing.assert_close(found, row["rollout_log_probs"][sampled], atol=1e-4, rtol=0)


def test_validation_reports_the_groups_and_the_run_keeps_its_dialect(start, tmp_path):
    run = start("starter", "algorithm.veg.full_probe_every=1000000", "algorithm.veg.max_calls=5")
    metrics = run.trainer._validate()
    groups = ("no_call", "mode1", "mode2", "calibrated", "unscored")
    assert sum(metrics[f"val-aux/veg/{group}/mean@1"] for group in groups) == pytest.approx(1)
    assert metrics["val-core/veg/acc/mean@1"] == metrics["val-aux/veg/reward/mean@1"] > 0
    run.trainer.on_train_begin()
    assert load_dialect(tmp_path / "run" / REMEMBERED).limits.max_calls == 5
    assert type(run.trainer.replay_buffer).__name__ == "ReplayBuffer"  # not the asynchronous one


def test_a_batch_of_prompts_over_verls_limit_stops_the_run_with_the_cause(real_verl, start):
    run = start("starter", "data.max_prompt_length=5", "actor_rollout_ref.rollout.n=2")
    with pytest.raises(BackendError, match=r"no rollout to train on.*data.max_prompt_length is 5"):
        real_verl.step(run.trainer)


def test_the_installed_trl_lets_verl_prepare_its_actor_and_our_trainer_says_why_it_cannot_start(references):
    from transformers import AutoModelForImageTextToText
    from verl.models.transformers.monkey_patch import apply_monkey_patch

    with pytest.raises(InputError, match=r"trl 1.20 or newer \(this is 0.27.0\)"):
        import veg_rl.rewards.trainer  # noqa: F401
    # Last, for it changes transformers' classes.
    apply_monkey_patch(AutoModelForImageTextToText.from_pretrained(references / "deepeyes" / "model"))
