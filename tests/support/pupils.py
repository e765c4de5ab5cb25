"""Small real models, taught just enough that their own samples call the tool 0 to 3 times and then guess."""

import random
from functools import cache
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory

import tiny
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from scripted import write_items

from veg_rl.agent import load_dialect
from veg_rl.agent.loading import REMEMBERED, remember_dialect
from veg_rl.agent.prompts import conversation
from veg_rl.agent.rollout import calls_at
from veg_rl.backends.checkpoint import Checkpoint
from veg_rl.data import load_samples
from veg_rl.images import Box
from veg_rl.models.encoders import make_encoder
from veg_rl.nouns import Trajectory, Turn

SETTINGS = {
    "max_steps": 1,
    "num_generations": 4,
    "per_device_train_batch_size": 12,
    "optim": "sgd",
    "learning_rate": 0.1,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "tau_sat": 0.0,  # so that a guesser has stop branches
    "counterfactuals": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "logging_steps": 1,
    "use_cpu": True,
}
_BOXES = [Box(0, 0, 67, 67), Box(67, 0, 200, 67)]  # crops of two sizes


@cache
def _home():
    return TemporaryDirectory(prefix="pupils-")


@cache
def pupil(family="qwen3_vl"):
    """A folder with the model and `items.jsonl`. The Qwen2.5-VL ties its head to its embeddings."""
    folder = Path(_home().name, family)
    items = write_items(folder, ["uses"] * 8)
    items.write_text(
        items.read_text().replace('"C"', '"A"').replace('"D"', '"B"')
    )  # half of guesses are right
    questions = [sample.question for sample in load_samples(items)]
    dialect = load_dialect(str(files("veg_rl.demo") / "dialect.yaml")).with_settings(max_calls=3)
    zooms = [turn.text for turn in calls_at(dialect, questions[0], _BOXES).turns]
    model, processor = getattr(tiny, family)()
    tokenizer = processor.tokenizer
    tokenizer.add_tokens([*zooms, dialect.answer.prefix])
    model.config.get_text_config().vocab_size = len(tokenizer)
    model.config.tie_word_embeddings = family == "qwen2_5_vl"
    torch.manual_seed(0)
    model = type(model)(model.config)
    encoder, rng = make_encoder(processor, dialect), random.Random(0)

    def lesson(question):
        looks = calls_at(dialect, question, rng.choices(_BOXES, k=rng.randrange(4)))
        texts = [turn.text for turn in looks.turns] + [dialect.answer.prefix + rng.choice("AB")]
        turns = tuple(Turn(text, (*tokenizer.encode(text), tokenizer.eos_token_id)) for text in texts)
        return encoder.encode(conversation(dialect, question, Trajectory(turns, looks.calls)))

    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(30):
        logprobs, taught = plain_logprobs(model, encoder, [lesson(question) for question in questions])
        (-logprobs[taught].mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    remember_dialect(dialect, folder)
    return folder


def plain_logprobs(model, encoder, rows):
    """From the model's ordinary logits: each next token's log-probability, and whether it was sampled."""
    inputs = encoder.token_inputs(rows, pad="right")
    logits = model(**inputs, **encoder.pixel_inputs([view for row in rows for view in row.views])).logits
    sampled = torch.zeros_like(inputs["input_ids"], dtype=torch.bool)
    for marks, row in zip(sampled, rows, strict=True):
        for span in row.sampled:
            marks[span.start : span.stop] = True
    return logits[:, :-1].log_softmax(-1).gather(2, inputs["input_ids"][:, 1:, None])[..., 0], sampled[:, 1:]


def lora(**options):
    return LoraConfig(**{"r": 4, "target_modules": r".*(language|text)_model\..*_proj"} | options)


def build(folder, out, *, start=None, peft_config=None, dtype="float32", **settings):
    """A trainer on the pupil's items, as the recipe makes it. `start` is an adapter to go on with."""
    from veg_rl.rewards.grpo.config import VegConfig  # late, for `make test-lowest`
    from veg_rl.rewards.grpo.trainer import VegTrainer

    args = VegConfig(str(out), **SETTINGS | settings)
    checkpoint, samples = Checkpoint.find(start or folder), load_samples(folder / "items.jsonl")
    return VegTrainer(
        checkpoint.load_model(dtype, trainable=True),
        args,
        samples,
        folder / REMEMBERED,
        held_out=load_samples(write_items(Path(out, f"held-{args.process_index}"), ["uses"] * 9))[8:]
        if args.audit_steps
        else (),
        processing_class=checkpoint.load_processor(),
        peft_config=peft_config,
    )


def recipe_flags(folder, out, more=""):
    words = "--audit_levels step --audit_limit 1 --num_generations 4 --counterfactuals 1 --tau_sat 0"
    words += f" --learning_rate 1e-3 --report_to none {more}"
    places = ["--model_name_or_path", folder, "--dataset_name", folder / "items.jsonl", "--output_dir", out]
    return [*map(str, places), *words.split()]


def saved_weights(folder):
    (path,) = Path(folder).glob("*model.safetensors")
    return load_file(path)


def identical(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)
