"""A new model family, added in this one file: LLaVA, on transformers' own classes."""

import pytest
import tiny
import torch
import transformers as tf
from pytest import approx
from scripted import small_dialect
from transformers.modeling_outputs import BaseModelOutputWithPooling
from trl import ModelConfig

from veg_rl.agent.rollout import calls_at
from veg_rl.agent.tasks import run
from veg_rl.audit import Model
from veg_rl.audit.levels.probe import Probe
from veg_rl.backends.families import FAMILIES, Family
from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.images import Box
from veg_rl.models.encoders import make_encoder

LLAVA = Family(
    dialect="mini-o3",
    lora_targets=r".*language_model\..*q_proj",
    shares_prefixes=True,
    pack_features=lambda embeddings, _: BaseModelOutputWithPooling(pooler_output=embeddings),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer = tiny.tokenizer_with(["<image>", "<|im_start|>", "<end_of_utterance>"], "<end_of_utterance>")
    processor = tf.LlavaProcessor(
        tf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}),
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=tiny.template("smolvlm"),
    )
    config = tf.LlavaConfig(
        text_config=tiny.text_config(tokenizer, model_type="llama"),
        vision_config={**tiny.VISION, "model_type": "clip_vision_model"},
        image_token_index=processor.image_token_id,
        vision_feature_layer=-1,
    )
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("llava")
    for part in (tf.LlavaForConditionalGeneration(config), processor):
        part.save_pretrained(folder)
    return folder


def probed(folder, question):
    """Whether prefixes were shared, and every reading of a rollout with two crops."""
    (model, processor), dialect = tiny.load(folder), small_dialect("plain")
    backend = TransformersBackend(model, make_encoder(processor, dialect), 8)
    probe = Probe(dialect, question, calls_at(dialect, question, [Box(0, 0, 40, 40), Box(50, 50, 90, 90)]))
    readings = run(backend, probe.everything(3, 0)).all_readings
    return bool(backend.layout), [value for reading in readings for value in reading.logprobs]


def test_it_shares_prefixes_and_reads_as_before(folder, sample, monkeypatch):
    shared, plain = probed(folder, sample.question)
    assert not shared and len(set(plain)) > 30
    monkeypatch.setitem(FAMILIES, "llava", LLAVA)
    assert probed(folder, sample.question) == (True, approx(plain, abs=1e-4))


def test_it_gets_its_dialect(folder, monkeypatch):
    assert Model(folder).dialect().name == "plain"
    monkeypatch.setitem(FAMILIES, "llava", LLAVA)
    assert Model(folder).dialect().name == "mini-o3"


def test_the_recipe_adapts_the_familys_layers(can_train, folder, monkeypatch, tmp_path):
    from veg_rl.rewards.common.starter import Starter
    from veg_rl.rewards.config import VegConfig

    monkeypatch.setitem(FAMILIES, "llava", LLAVA)
    starter = Starter.find(ModelConfig(str(folder), use_peft=True), VegConfig(str(tmp_path)))
    assert starter.config.lora_target_modules == LLAVA.lora_targets
