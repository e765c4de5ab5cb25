"""A frozen vision tower runs once for each image, and readings keep float32 logits."""

import pytest
import tiny
import torch
from peft import LoraConfig
from scripted import small_dialect
from training import same, update

from veg_rl.agent.prompts import answer_slot, conversation
from veg_rl.backends.checkpoint import Checkpoint
from veg_rl.backends.hf import vision
from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.models.encoders import make_encoder
from veg_rl.nouns import Trajectory
from veg_rl.protocol import Score


def lora(layers=r".*(language|text)_model\..*_proj"):
    return LoraConfig(r=4, target_modules=layers, init_lora_weights=False)


@pytest.fixture
def encoded(monkeypatch):
    """Each view of a real photo that goes through a tower, outside a pass with a gradient."""
    views, encode = [], vision.ImageInputs._encode

    def counting(self, new):
        views.extend(view for view in new if view.fill == "photo")
        return encode(self, new)

    monkeypatch.setattr(vision.ImageInputs, "_encode", counting)
    return views


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "idefics3"])
def test_features_give_the_update_of_pixels_and_are_made_once(build, monkeypatch, encoded, family):
    pytest.importorskip("transformers", "5.17")  # as training needs; the audit runs on older ones
    scripts = [["<zoom>[200, 200, 600, 600]</zoom>", " Answer: A"], [" Answer: B"]] * 2
    settings = {"max_steps": 2, "learning_rate": 0.1}  # with TRL's checkpointing

    def train():
        torch.manual_seed(0)
        trainer = build(scripts, family, small_dialect("plain"), peft_config=lora(), **settings)
        tower, passes = trainer.model.get_encoder("image"), []
        tower.register_forward_hook(
            lambda _, __, out: (
                passes.append(out.last_hidden_state.requires_grad) if torch.is_grad_enabled() else None
            )
        )
        return update(trainer), passes, len(trainer.model.get_input_embeddings()._forward_hooks)

    ours, passes, hooks = train()
    assert len(encoded) == len(set(encoded)) == 2 and passes == [] and hooks == 0
    monkeypatch.setattr("veg_rl.rewards.common.likelihood.takes_features", lambda _: False)
    theirs, passes, _ = train()
    assert same(ours, theirs) and passes == [
        False,
        False,
    ]  # with pixels too, no backward pass goes through it


def test_a_tower_that_is_trained_is_shown_pixels(build):
    trainer = build(peft_config=lora(r".*visual\..*qkv"))
    assert update(trainer).norm() > 1e-3 and trainer._likelihood.store is None


def test_a_folder_serves_other_runs_but_not_other_towers(checkpoint, sample, tmp_path, encoded):
    dialect = small_dialect()
    request = Score(answer_slot(dialect, conversation(dialect, sample.question, Trajectory())), ("A", "B"))

    def read(folder, **options):
        found = Checkpoint.find(folder)
        encoder = make_encoder(found.load_processor(), dialect)
        encoded.clear()
        (scores,) = TransformersBackend.load(found, encoder, device="cpu", **options).score([request])
        return scores.logprobs, len(encoded)

    kept = {"feature_dir": tmp_path / "features"}
    assert read(checkpoint()) == read(checkpoint(), **kept)
    assert read(checkpoint(), **kept) == (read(checkpoint())[0], 0)
    assert read(tiny.save_adapter(checkpoint(), tmp_path / "language"), **kept)[1] == 0
    assert (
        read(tiny.save_adapter(checkpoint(), tmp_path / "eyes", target_modules=r".*visual\..*qkv"), **kept)[1]
        == 1
    )
    assert read(checkpoint(), dtype="bfloat16", **kept)[1] == 1
    for path in kept["feature_dir"].iterdir():
        path.write_bytes(path.read_bytes()[:100])
    assert read(checkpoint(), **kept) == read(checkpoint())


def test_readings_in_bfloat16_take_their_logits_in_float32(checkpoint, sample):
    model, processor = tiny.load(checkpoint())
    model.lm_head.weight.data *= 50  # large logits, which bfloat16 holds coarsely
    model, dialect, states = model.bfloat16(), small_dialect(), []
    encoder = make_encoder(processor, dialect)
    backend = TransformersBackend(model, encoder, 1)
    model.lm_head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
    slot = answer_slot(dialect, conversation(dialect, sample.question, Trajectory()))
    (scores,) = backend.score([Score(slot, tuple("ABCD"))])
    tokens = [token for (token,) in encoder.branch(slot, "ABCD")[1]]
    exact = (states[-1].double() @ model.lm_head.weight.double().T).flatten().log_softmax(0)[tokens]
    coarse = model.lm_head(states[-1]).double().flatten().log_softmax(0)[tokens]
    assert scores.logprobs == pytest.approx(exact.tolist(), abs=1e-4) and (exact - coarse).abs().max() > 1e-2
