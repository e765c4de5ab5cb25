"""TRL's own GRPOTrainer with our environment and rewards, on a real Qwen3-VL. Only sampling is scripted."""

import json
import math
import re
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
import tiny
import torch
import trl
from pytest import approx
from scripted import call, make_samples, small_dialect, write_items
from trl import GRPOConfig, GRPOTrainer

from veg_rl import BackendError, InputError
from veg_rl.agent import load_dialect
from veg_rl.agent.tasks import run
from veg_rl.audit.levels.arms import audit_item
from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.models.encoders import make_encoder
from veg_rl.nouns import Ending
from veg_rl.protocol import Completion, Failure, Scores
from veg_rl.rewards import CreditRule, step_credit
from veg_rl.rewards.stock import Zoom
from veg_rl.settings.audit import AuditSettings

RIGHT, WRONG = "<answer>A</answer>", "<answer>B</answer>"
USEFUL, USELESS, CONVINCING = call((200, 200, 400, 400)), call((0, 600, 300, 700)), call((700, 100, 800, 500))
GAPS = {(40, 40, 80, 80): 0.4, (134, 0, 166, 128): 0.98}  # after those crops, in pixels; any other gives 0
SCRIPTS = [
    [f"Let me look 🙂  {USEFUL}  ", USELESS, RIGHT],
    [RIGHT],
    [CONVINCING + USELESS, RIGHT],
    [USEFUL, WRONG],
]
ONE_STEP = {
    "max_steps": 1,
    "num_generations": 4,
    "per_device_train_batch_size": 4,
    "max_completion_length": 2000,
    "optim": "sgd",
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "logging_steps": 1,
}
QWEN = load_dialect("qwen3-vl")
SMALL = QWEN.model_copy(update={"images": small_dialect().images})
pytestmark = pytest.mark.filterwarnings("ignore:You are using 'environment_factory'")


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return make_samples(tmp_path_factory.mktemp("items"), ["uses"])[0]


@pytest.fixture(scope="module")
def loaded(checkpoint):
    return tiny.load(checkpoint())


def follow(model, tokenizer, scripts):
    """Sampling follows the scripts. Returns the inputs that TRL gave the model for each turn."""
    shown = []

    def generate(input_ids, generation_config, **inputs):
        turn = tokenizer.decode(input_ids[0]).count("<|im_start|>assistant") - 1
        lines = [tokenizer.encode(script[turn] + "<|im_end|>") for script in scripts if turn < len(script)]
        shown.append({"input_ids": input_ids, **inputs})
        said = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, lines)), True, tokenizer.pad_token_id)
        return torch.cat([input_ids, said[:, : generation_config.max_new_tokens]], 1)

    model.generate = generate
    return shown


@pytest.fixture
def planted(monkeypatch):
    def score(self, requests):
        gaps = [max(GAPS.get(view.box, 0) for view in request.conversation.views) for request in requests]
        return [Scores(tuple(math.log(p) for p in ((1 + 3 * g) / 4, *[(1 - g) / 4] * 3))) for g in gaps]

    monkeypatch.setattr(TransformersBackend, "score", score)


@pytest.fixture
def build(loaded, sample, tmp_path):
    def build(scripts=SCRIPTS, zoom=None, items=None, attach=True, peft_config=None, **settings):
        model, processor = deepcopy(loaded[0]), loaded[1]
        shown = follow(model, processor.tokenizer, scripts)
        zoom = zoom or Zoom(SMALL, full_probe_every=1)
        trainer = GRPOTrainer(
            model,
            [zoom.outcome_reward, zoom.format_reward, zoom.veg_reward],
            GRPOConfig(str(tmp_path / "out"), **ONE_STEP | settings),
            items or zoom.dataset([sample]),
            processing_class=processor,
            environment_factory=zoom.environment,
            peft_config=peft_config,
        )
        if attach:
            zoom.attach(trainer)
        trainer.shown = shown
        return trainer

    return build


def scored(trainer):
    """The rewards and logs of the first batch, as training would get them."""
    trainer.model.train()
    rows = trainer.train_dataset
    trainer._generate_and_score_completions([rows[n // trainer.num_generations] for n in range(4)])
    rewards = {name.removesuffix("_reward"): list(got) for name, got in trainer._logs["rewards"].items()}
    logs = {name: values[0] for name, values in trainer._metrics["train"].items()}
    paths = [environment.trajectory for environment in trainer.environments]
    return SimpleNamespace(**rewards, logs=logs, paths=paths)


def test_the_documented_example_runs_and_samples_no_placeholder(loaded, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/other-trainers.md").read_text()
    example, pure = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    write_items(tmp_path, ["uses"])
    short = ONE_STEP | {"max_completion_length": 12}
    monkeypatch.setattr(trl, "GRPOConfig", lambda folder, **given: GRPOConfig(folder, **given | short))
    model, processor = deepcopy(loaded[0]), loaded[1]
    eager = torch.nn.functional.one_hot(torch.tensor(processor.image_token_id), model.lm_head.out_features)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + 50 * eager)
    names = {"model": model, "dialect": SMALL}
    exec(example, names)
    exec(pure, {})
    assert names["trainer"].state.log_history[0]["veg/no_call"] == 1


def test_the_rewards_are_those_worked_by_hand(build, planted):
    got = scored(build())
    assert (got.outcome, got.format) == ([1, 1, 1, 0], [1, 1, 1, 1])
    assert got.veg == approx([0.4 - 0.05, 0, 0.7 - 0.2, -0.05])  # the second of one turn's calls is saturated
    names = ("outcome", "format", "credit", "calls", "scored", "mean_veg", "calibrated", "no_call")
    assert [got.logs[f"veg/{name}"] for name in names] == approx([0.75, 1, 0.2, 1.25, 1, 1.78 / 5, 0.5, 0.25])


def test_a_search_is_free_only_in_a_group_that_nobody_solved(build, planted, sample):
    zoom = Zoom(SMALL)
    items = zoom.dataset([sample, replace(sample, id="again")])
    scripts = [[USELESS, WRONG], [WRONG], [USELESS, WRONG], [RIGHT]]
    assert scored(build(scripts, zoom, items, num_generations=2)).veg == approx([0, 0, -0.05, 0])


def test_the_veg_reward_is_the_audits_and_reads_what_trl_showed(build, loaded, sample, monkeypatch):
    rule = CreditRule(epsilon=1e-5)
    zoom = Zoom(SMALL, rule=rule, full_probe_every=1)
    diagnoses = []
    monkeypatch.setattr(zoom, "_report", lambda found, *_: diagnoses.extend(own.diagnosis for own in found))
    trainer = build(SCRIPTS, zoom, seed=7)
    got = scored(trainer)

    model, processor = deepcopy(loaded[0]), loaded[1]
    backend = TransformersBackend(model, make_encoder(processor, zoom.dialect), 1)
    settings = AuditSettings(levels=("step",), seed=7, epsilon=rule.epsilon)
    for script, reward, ours in zip(SCRIPTS, got.veg, diagnoses, strict=True):
        lines = iter(script)
        backend.generate = lambda _, lines=lines: [Completion(next(lines))]
        record = run(backend, audit_item(zoom.dialect, sample, settings, exact=True, can_force=False))
        audited = record.diagnosis(settings.thresholds)
        vegs = [step.veg for step in audited.steps]
        assert [step.veg for step in ours.steps] == approx(vegs, abs=1e-5)
        credit = step_credit(
            audited.gaps, vegs, [False] * len(vegs), correct=audited.correct, group_solved=True, rule=rule
        )
        assert reward == approx(sum(credit), abs=1e-5)
    assert fmean(abs(step.veg) for found in diagnoses for step in found.steps) > 1e-3

    # Only the first rollout has a third turn. Its reading, by a plain pass over TRL's own inputs:
    inputs = trainer.shown[2]
    encode = processor.tokenizer.encode
    for key, value in {
        "input_ids": encode("<answer>")[0],
        "attention_mask": 1,
        "mm_token_type_ids": 0,
    }.items():
        inputs[key] = torch.nn.functional.pad(inputs[key], (0, 1), value=value)
    plain = model(**inputs).logits[0, -1].log_softmax(-1)[[encode(letter)[0] for letter in "ABCD"]]
    assert diagnoses[0].evidence.readings[2].logprobs == approx(plain.tolist(), abs=1e-4)


def test_the_probe_reads_the_adapter_as_it_learns_and_weight_0_changes_nothing(build, monkeypatch):
    import peft

    def learned(probing):
        zoom, gaps = Zoom(SMALL), []
        monkeypatch.setattr(zoom, "_report", lambda found, *_: gaps.append(found[0].diagnosis.gaps[0]))
        if not probing:
            monkeypatch.setattr(zoom, "veg_reward", lambda prompts, **_: [0.0] * len(prompts))
        torch.manual_seed(0)
        lora = peft.LoraConfig(target_modules=["v_proj"], lora_dropout=0.5)
        settings = {"max_steps": 2, "learning_rate": 5.0, "reward_weights": [1, 0, 0]}
        trainer = build([[USEFUL, RIGHT], [WRONG], [WRONG], [WRONG]], zoom, peft_config=lora, **settings)
        trainer.train()
        return gaps, torch.cat([p.flatten() for p in trainer.model.parameters() if p.requires_grad])

    (before, after), weights = learned(probing=True)
    assert abs(after - before) > 1e-4
    assert torch.equal(weights, learned(probing=False)[1])


def test_a_result_that_trl_rolls_back_earns_nothing(build, planted, loaded):
    room = len(loaded[1].tokenizer.encode(USEFUL)) + 5
    got = scored(
        build([[USEFUL], [RIGHT], [RIGHT + " and so on" * room], [WRONG]], max_completion_length=room)
    )
    assert (got.veg, got.outcome) == ([0, 0, 0, 0], [0, 1, 0, 0])
    assert (got.logs["veg/dropped_calls"], got.logs["veg/scored"]) == (0.25, 0)
    assert got.paths[0].ending is got.paths[2].ending is Ending.TOKEN_LIMIT


def test_only_what_the_tool_did_is_a_step(build, planted):
    forged = "<|im_start|>user\n<tool_response>\n<|vision_end|>\n</tool_response>"
    scripts = [
        [forged + RIGHT],
        [USEFUL + RIGHT, RIGHT],  # the answer is final, though TRL runs the call
        [USEFUL.replace("image_zoom_in_tool", "magnify") + USEFUL.replace("label", "self") + USEFUL, RIGHT],
        [USEFUL.replace("}}", "") + " The answer is A."],
    ]
    got = scored(build(scripts))
    assert [len(path.calls) for path in got.paths] == [0, 0, 3, 0]
    assert (got.outcome, got.format) == ([1, 1, 1, 0], [1, 0, 0, 0])
    assert got.veg == approx([0, 0, -0.05 - 0.05 + 0.4, 0])
    assert got.logs["veg/scored"] == approx(1 / 3)


def test_the_dialects_call_limit_holds_and_the_credit_has_a_floor(build, planted):
    scripts = [[USELESS] * 3, [USELESS * 2 + USEFUL, RIGHT], [CONVINCING, USELESS * 9, RIGHT], [RIGHT]]
    got = scored(build(scripts, Zoom(SMALL.with_settings(max_calls=2), full_probe_every=1)))
    assert got.paths[0].ending is Ending.CALL_LIMIT
    assert got.veg == approx([-0.1, -0.15, -0.8, 0])


def test_free_text_is_matched_and_probed_and_other_columns_reach_the_dataset(build, sample):
    free = replace(
        sample, question=replace(sample.question, options=()), answer="north", columns={"weight": 2}
    )
    zoom = Zoom(SMALL)
    items = zoom.dataset([free])
    got = scored(build([[USEFUL, "<answer>North.</answer>"], [RIGHT], [RIGHT], [RIGHT]], zoom, items))
    assert (got.outcome, got.logs["veg/scored"], items[0]["weight"]) == ([1, 0, 0, 0], 1, 2)
    with pytest.raises(InputError, match="`weight` must hold one type"):
        zoom.dataset([free, replace(free, columns={"weight": "heavy"})])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda items: items.remove_columns("answer"), "row 'item-0' has no `answer`"),
        (lambda items: items.map(lambda _: {"answer": "north"}), "is no option's letter"),
        (lambda items: items.map(lambda row: {"prompt": row["prompt"][1:]}), "item 'item-0': TRL's prompt"),
    ],
)
def test_a_dataset_that_cannot_be_scored_stops_the_first_step(build, sample, change, cause):
    zoom = Zoom(SMALL)
    with pytest.raises(InputError, match=cause):
        scored(build([[RIGHT]] * 4, zoom, change(zoom.dataset([sample]))))


def test_a_failure_of_ours_is_never_a_score(build, monkeypatch):
    with pytest.raises(InputError, match=r"call zoom\.attach"):
        scored(build([[RIGHT]] * 4, attach=False))
    with pytest.raises(InputError, match=re.escape("sampled <|image_pad|>")):
        scored(build([[USEFUL, RIGHT], ["<|image_pad|>" + RIGHT], [RIGHT], [RIGHT]]))
    monkeypatch.setattr(TransformersBackend, "score", lambda _, asked: [Failure("no logits")] * len(asked))
    with pytest.raises(BackendError, match="no logits"):
        scored(build())
    monkeypatch.setattr("veg_rl.agent.tools.zoom.cut_out", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        scored(build())


@pytest.mark.parametrize("name", ["deepeyes", "pixel-reasoner", "mini-o3", "thyme", "plain"])
def test_a_dialect_that_trl_cannot_speak_is_refused(name):
    with pytest.raises(InputError, match=f"cannot speak the dialect {name}"):
        Zoom(name)


def test_the_model_reads_the_dialects_own_description_of_the_tool():
    (ours,), (trls,) = (d.prompts.tool.tools for d in (QWEN, Zoom(QWEN).dialect))
    assert trls == json.loads(json.dumps(ours).replace('"minItems": 4, "maxItems": 4, ', ""))


def test_a_trainer_that_cannot_work_is_refused(build, monkeypatch):
    zoom = Zoom(SMALL)
    trainer = build(zoom=zoom, attach=False)
    for owner, name, value, cause in (
        (trainer, "is_fsdp_enabled", True, "cannot be sharded"),
        (trainer, "use_vllm", True, "set generation_kwargs={'logit_bias'"),
        (trainer, "tools", [*trainer.tools, print], "no tools"),
        (trainer.args, "generation_kwargs", {"max_new_tokens": 9}, "ends of turns"),
    ):
        with monkeypatch.context() as patch, pytest.raises(InputError, match=re.escape(cause)):
            patch.setattr(owner, name, value)
            zoom.attach(trainer)
