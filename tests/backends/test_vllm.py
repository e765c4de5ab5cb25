"""vLLM against the transformers backend.

Tests marked `vllm` start real engines, one at a time: `make test-vllm`. The others need no vLLM.
"""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
from PIL import Image, ImageDraw
from pytest import approx
from real_vllm import ENVIRONMENT, serving
from scripted import make_samples, small_dialect

from veg_rl import InputError
from veg_rl.agent.prompts import answer_slot, conversation
from veg_rl.agent.rollout import calls_at
from veg_rl.audit import AuditSettings, Model, merge_adapter, run_audit
from veg_rl.audit.store.folder import Run
from veg_rl.backends.checkpoint import Checkpoint
from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.backends.tokens.encoding import Encoder
from veg_rl.backends.vllm.backend import VllmBackend
from veg_rl.backends.vllm.startup import decisive, engine_arguments, is_trained
from veg_rl.errors import BackendError
from veg_rl.images import Box, Photo
from veg_rl.nouns import Trajectory, Turn
from veg_rl.protocol import Completion, Decoding, Failure, Generate, Message, Score, Scores

SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ENGINE_ARGS = {"enforce_eager": True, "max_model_len": 2048, "max_num_seqs": 4}
DIALECT = small_dialect("plain")


def parts(folder):
    checkpoint = Checkpoint.find(folder)
    return checkpoint, Encoder(checkpoint.load_processor(), DIALECT.images.processor)


@pytest.fixture(scope="class")
def environment():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        yield patch


# Without vLLM.


def test_a_missing_vllm_is_named(checkpoint, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    for name in ("vllm", "vllm.exceptions"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=r"pip install '\.\[vllm\]'"):
        VllmBackend.load(*parts(checkpoint("qwen2_5_vl")))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"engine_args": {"logprobs_mode": "processed_logprobs"}}, "cannot set logprobs_mode"),
        ({"engine_args": {"revision": "v2"}}, "cannot set revision"),
        ({"engine_args": {"mm_processor_kwargs": {}}}, "images.processor"),
        ({"engine_args": []}, "must map"),
        ({"tensor_parallel_size": 0}, "1 or more"),
    ],
)
def test_settings_that_would_falsify_a_run_are_refused(checkpoint, options, cause):
    with pytest.raises(InputError, match=cause):
        VllmBackend.load(*parts(checkpoint("qwen2_5_vl")), **options)


def test_a_qwen3_whose_positions_vllm_would_compute_otherwise_is_refused(tmp_path):
    config = tiny.save_for_vllm("qwen3_vl", tmp_path) / "config.json"
    config.write_text(config.read_text().replace("mrope_interleaved", "unused"))
    with pytest.raises(InputError, match="mrope_interleaved"):
        VllmBackend.load(*parts(tmp_path))


def test_the_engine_gets_the_base_model_the_rank_and_the_dialects_resolution(checkpoint, tmp_path):
    adapter, encoder = parts(tiny.save_adapter(checkpoint("idefics3"), tmp_path))
    given = {"max_model_len": 900, "gpu_memory_utilization": 0.5, "hf_token": "secret"}
    expected = given | {
        "model": str(checkpoint("idefics3")),
        "tensor_parallel_size": 2,
        "max_lora_rank": 32,
        "mm_processor_kwargs": {"do_image_splitting": False},
        "enable_prefix_caching": True,
    }
    assert expected.items() <= engine_arguments(adapter, encoder, 2, given).items()
    assert decisive(given) == {"max_model_len": 900}


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("qwen2_5_vl", {"target_modules": ["up_proj"]}, r"visual\.blocks\.0\.mlp\.up_proj"),
        ("idefics3", {"target_modules": ["q_proj"]}, r"vision_model\.encoder\.layers"),
        ("idefics3", {"target_modules": ["proj"]}, "connector"),
        ("qwen2_5_vl", {"use_dora": True}, "use_dora"),
        ("qwen2_5_vl", {"alpha_pattern": {"q_proj": 3}}, "alpha_pattern"),
        ("qwen2_5_vl", {"modules_to_save": ["merger"]}, "modules_to_save"),
        ("qwen2_5_vl", {"init_lora_weights": "pissa"}, "pissa"),
        ("qwen2_5_vl", {"r": 513}, "513"),
    ],
)
def test_an_adapter_that_vllm_would_apply_in_part_is_refused(checkpoint, tmp_path, family, options, cause):
    with pytest.raises(InputError, match=f"{cause}.*use the transformers engine"):
        VllmBackend.load(*parts(tiny.save_adapter(checkpoint(family), tmp_path, **options)))


@pytest.mark.parametrize("new", [True, False])
def test_a_new_adapter_is_not_expected_to_have_an_effect(checkpoint, tmp_path, new):
    adapter = tiny.save_adapter(checkpoint("qwen2_5_vl"), tmp_path, init_lora_weights=new)
    assert is_trained(Checkpoint.find(adapter)) is not new


# Whole audits of SmolVLM.


def write_signs(folder):
    """Pictures with one word, too small to read unless it is cropped."""
    folder.mkdir()
    words, rows = ["HOTEL", "BAKERY", "POLICE", "GARAGE"], []
    for index, ground in enumerate(("skyblue", "tan", "darkseagreen")):
        x, y = 400 + 900 * index, 2200 - 700 * index
        image = Image.new("RGB", (3072, 3072), ground)
        draw = ImageDraw.Draw(image)
        draw.rectangle((x + 8, y + 32, x + 88, y + 64), "white")
        draw.text((x + 48, y + 48), words[index], "black", anchor="mm", font_size=18)
        image.save(folder / f"{index}.png")
        question = {"question": "Which word is on the sign?", "options": words, "answer": "ABC"[index]}
        rows.append(
            {"id": words[index], "image": f"{index}.png", **question, "boxes": [[x, y, x + 96, y + 96]]}
        )
    (folder / "items.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "items.jsonl"


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    """Run the step level on gold crops. Gives the summary and each item's diagnosis."""
    folder = tmp_path_factory.mktemp("audits")
    items = os.environ.get("VEG_RL_TEST_ITEMS") or write_signs(folder / "items")
    settings = AuditSettings(levels="step", crops="gold")

    def run(name, **where):
        with Model(SMOL, **where) as model:
            summary = run_audit(model, items, folder / name, settings, dialect="plain")
        assert not summary["errors"]
        records = Run.open(folder / name).records
        return summary, [record.diagnosis(settings.thresholds) for record in records]

    return run


@pytest.fixture(scope="module")
def reference(audit):
    return audit("transformers", dtype="float32")[1]


def assert_same_audit(summary, diagnoses, reference):
    ours, theirs = ([step.veg for item in run for step in item.steps] for run in (diagnoses, reference))
    worst = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    same = sum(a.trajectory.answer == b.trajectory.answer for a, b in zip(diagnoses, reference, strict=True))
    print(f"{len(ours)} VEGs from {min(theirs):.3f} to {max(theirs):.3f}, largest difference {worst:.1e}")
    print(f"{same} of {len(reference)} answers the same; {summary['usage']}")
    assert max(map(abs, theirs)) > 0.02, "on these items a VEG of 0 would pass"
    assert worst < 0.01 and same == len(reference)
    assert summary["usage"]["cached_tokens"] > 0


@pytest.fixture(scope="class")
def server(tmp_path_factory):
    flags = ["--mm-processor-kwargs", json.dumps(DIALECT.images.processor)]
    with serving(SMOL, tmp_path_factory.mktemp("server") / "log", flags) as url:
        yield f"{url}/v1"


@pytest.mark.vllm
class TestServer:
    def test_each_veg_is_that_of_transformers(self, server, audit, reference):
        assert_same_audit(*audit("server", base_url=server), reference)

    def test_check_passes(self, server):
        command = [Path(sys.executable).with_name("veg-rl"), "check", "--model", SMOL, "--dialect", "plain"]
        assert subprocess.run([*command, "--base-url", server]).returncode == 0


@pytest.mark.vllm
def test_a_merged_qlora_adapter_is_served_with_its_own_readings(tmp_path):
    from veg_rl.rewards.teaching import teach

    items, taught = write_signs(tmp_path / "items"), tmp_path / "taught"
    steps = {"max_steps": 2, "gradient_accumulation_steps": 1, "learning_rate": 1e-3, "warmup_steps": 0}
    teach(SMOL, items, taught, dialect="plain", use_peft=True, load_in_4bit=True, **steps)
    merged = merge_adapter(taught, tmp_path / "merged")["out"]

    def scores(name, model, **options):
        options |= {"levels": "step", "crops": "gold", "counterfactuals": 2, "limit": 1, "skip_check": True}
        run_audit(model, items, tmp_path / name, **options)
        (record,) = Run.open(tmp_path / name).records
        return [score for reading in record.arms["tool"].evidence.all_readings for score in reading.logprobs]

    adapted, before = scores("adapter", taught), scores("base", SMOL, dialect="plain", load_in_4bit=True)
    flags = ["--mm-processor-kwargs", json.dumps(DIALECT.images.processor)]
    with serving(merged, tmp_path / "log", flags) as url:
        served = scores("served", merged, base_url=f"{url}/v1")
    print(f"largest difference {max(abs(a - b) for a, b in zip(adapted, served, strict=True)):.1e}")
    assert served == approx(adapted, abs=1e-3) and adapted != approx(before, abs=0.01)


@pytest.mark.vllm
@pytest.mark.usefixtures("environment")
class TestAuditInProcess:
    def test_each_veg_is_that_of_transformers(self, audit, reference):
        assert_same_audit(
            *audit("engine", engine="vllm", dtype="float32", engine_args=ENGINE_ARGS), reference
        )

    @pytest.mark.parametrize("wrong", [{"max_model_length": 9}, {"gpu_memory_utilization": 7}])
    def test_arguments_that_vllm_refuses_are_bad_input(self, wrong):
        with pytest.raises(InputError, match=next(iter(wrong))):
            VllmBackend.load(*parts(SMOL), engine_args=wrong)


# With a real engine, or with transformers standing in for one.


class Pair:
    """One checkpoint in both backends, and conversations with 0, 1 and 2 crops."""

    def __init__(self, folder, items):
        checkpoint, self.encoder = parts(folder)
        self.question = make_samples(items, ["uses"])[0].question
        boxes = [Box(50, 50, 190, 90), Box(0, 0, 32, 32)]
        paths = [calls_at(DIALECT, self.question, boxes[:count]) for count in range(3)]
        self.contexts = [conversation(DIALECT, self.question, path) for path in paths]
        self.reference = TransformersBackend.load(checkpoint, self.encoder, device="cpu")
        self.vllm = VllmBackend.load(checkpoint, self.encoder, engine_args=ENGINE_ARGS)

    def assert_same_scores(self, requests):
        ours, theirs = self.vllm.score(requests), self.reference.score(requests)
        assert [r.lengths for r in ours] == [r.lengths for r in theirs]
        pairs = [
            p for a, b in zip(ours, theirs, strict=True) for p in zip(a.logprobs, b.logprobs, strict=True)
        ]
        print(f"largest difference in {len(pairs)} scores: {max(abs(a - b) for a, b in pairs):.1e} nats")
        assert [a for a, _ in pairs] == approx([b for _, b in pairs], abs=5e-3)
        return ours


REAL = [pytest.param(family, marks=pytest.mark.vllm) for family in ("qwen2_5_vl", "qwen3_vl", "smolvlm")]


@pytest.fixture(scope="class", params=["stand-in", *REAL])
def pair(request, environment, checkpoint, tmp_path_factory):
    """Each model carries a LoRA adapter, so the reference is PEFT."""
    folder = tmp_path_factory.mktemp("pair")
    if request.param == "stand-in":
        tiny.stand_in_for_vllm(environment)
        base = checkpoint("qwen2_5_vl")
    else:
        base = SMOL if request.param == "smolvlm" else tiny.save_for_vllm(request.param, folder / "base")
    pair = Pair(tiny.save_adapter(base, folder / "adapter", lora_alpha=4), folder / "items")
    yield pair
    pair.vllm.close()


class TestInProcess:
    def test_letters_and_free_text_score_as_under_peft(self, pair):
        letters = (" A", " B", " C", " D")
        slots = [answer_slot(DIALECT, context) for context in pair.contexts]
        merging = pair.contexts[1].then(Message("assistant", ("<answer>",)))
        requests = [Score(slot, letters) for slot in slots]
        requests += [Score(merging, tuple("ABCD")), Score(slots[1], (" a pink square, top left",))]
        replies = pair.assert_same_scores(requests)
        assert replies[-1].lengths[0] > 3
        assert pair.vllm.preview(requests[3]) == pair.reference.preview(requests[3])

    def test_the_adapter_is_large_enough_to_be_missed(self, pair):
        base = Checkpoint.find(pair.vllm.describe()["name"]).base
        request = Score(answer_slot(DIALECT, pair.contexts[0]), (" A", " B"))
        (plain,) = TransformersBackend.load(base, pair.encoder, device="cpu").score([request])
        assert pair.vllm.score([request])[0].logprobs != approx(plain.logprobs, abs=0.02)

    def test_crops_that_differ_only_in_pixels_are_not_confused(self, pair):
        paths = [calls_at(DIALECT, pair.question, [Box(x, x, x + 40, x + 40)]) for x in (40, 120)]
        paths[1] = replace(paths[1], turns=paths[0].turns)
        slots = [answer_slot(DIALECT, conversation(DIALECT, pair.question, path)) for path in paths]
        real, other = pair.assert_same_scores([Score(slot, (" A", " B")) for slot in slots])
        assert real.logprobs != approx(other.logprobs, abs=1e-2)

    def test_sampled_tokens_and_an_image_inside_the_turn_go_in_as_they_are(self, pair):
        ids = tuple(token for letter in "Answer" for token in pair.encoder.tokenizer.encode(letter))
        turn = Message("assistant", (Turn("Answer", ids), "<o>", pair.contexts[1].views[1], "</o>"))
        pair.assert_same_scores([Score(pair.contexts[0].then(turn), (" A", " B"))])

    def test_greedy_replies_and_their_endings_are_the_same(self, pair):
        slot = pair.contexts[1].then(Message("assistant", ("The picture shows",)))
        requests = [Generate(context, Decoding(), 0, 8) for context in (slot, *pair.contexts[:2])]
        long, *_ = expected = pair.reference.generate(requests)
        more = [
            replace(requests[0], stop=pair.encoder.decode(long.token_ids[:3])[1:-1]),
            replace(requests[0], max_length=long.prompt_tokens + 2),
            replace(requests[0], max_length=long.prompt_tokens),
            replace(requests[0], decoding=Decoding(temperature=1.5, top_k=1)),
        ]
        expected += pair.reference.generate(more)
        assert expected[3].finished and len(expected[3].token_ids) < len(long.token_ids)
        assert pair.vllm.generate(requests + more) == expected

    def test_a_sampled_reply_depends_on_its_seed(self, pair):
        decoding = Decoding(temperature=2, top_p=0.99, presence_penalty=1)
        requests = [Generate(pair.contexts[0], decoding, 2**63 - 1 - n, 6) for n in range(3)]
        together = pair.vllm.generate(requests)
        assert len({reply.token_ids for reply in together}) == 3
        assert pair.vllm.generate(requests[2:]) == together[2:]

    def test_a_request_that_cannot_be_served_fails_alone(self, pair, tmp_path):
        whole = pair.question.photo
        (tmp_path / "cut.png").write_bytes(Path(whole.path).read_bytes()[:300])
        cut = replace(pair.question, photo=Photo(str(tmp_path / "cut.png"), "cut", whole.size))
        new = conversation(DIALECT, pair.question, calls_at(DIALECT, pair.question, [Box(7, 7, 77, 77)]))
        good = Generate(new, Decoding(), 0, 2)
        replies = pair.vllm.generate(
            [
                replace(good, conversation=pair.contexts[0]),
                replace(good, conversation=conversation(DIALECT, cut, Trajectory())),
                replace(good, decoding=Decoding(presence_penalty=3)),
                replace(good, seed=1, stop="x", conversation=pair.contexts[1]),
                good,
            ]
        )
        assert [type(reply) for reply in replies] == [Completion, Failure, Failure, Completion, Completion]
        assert "cut.png" in replies[1].error and "presence_penalty" in replies[2].error
        assert replies[-1:] == pair.reference.generate([good])

        slots = [new.then(Message("assistant", (text,))) for text in ("7" * 2048, "7")]
        long, short = pair.vllm.score([Score(slot, (" A",)) for slot in slots])
        assert "max_model_len" in long.error and isinstance(short, Scores)

    def test_a_closed_engine_is_an_error_and_keeps_its_count(self, pair):
        request = Score(answer_slot(DIALECT, pair.contexts[0]), ("1", "2"))
        before = pair.vllm.usage()["prompt_tokens"]
        pair.vllm.score([request])
        pair.vllm.close()
        assert pair.vllm.usage()["prompt_tokens"] - before == pair.vllm.preview(request).tokens
        with pytest.raises(BackendError, match="closed"):
            pair.vllm.score([request])


def test_an_engine_that_drops_the_adapter_or_reads_other_tokens_is_refused(checkpoint, tmp_path, monkeypatch):
    engine = tiny.stand_in_for_vllm(monkeypatch)
    enqueue = engine.enqueue
    monkeypatch.setattr(engine, "enqueue", lambda *args, **_: enqueue(*args))
    with pytest.raises(InputError, match="the scores are the same without it"):
        VllmBackend.load(
            *parts(tiny.save_adapter(checkpoint("qwen2_5_vl"), tmp_path)), engine_args=ENGINE_ARGS
        )
    found, encoder = parts(checkpoint("qwen2_5_vl"))
    encoder.processor.image_processor.size.longest_edge = 1024
    with pytest.raises(InputError, match="read other tokens"):
        VllmBackend.load(found, encoder, engine_args=ENGINE_ARGS)
