"""A real trainer with scripted rollouts and readings, so that its advantages can be worked out by hand."""

import math

import tiny
import torch
from scripted import call, small_dialect

from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.nouns import Turn
from veg_rl.protocol import Completion, Scores

RIGHT, WRONG = "<answer>A</answer>", "<answer>B</answer>"
USEFUL, USELESS, CONVINCING = (200, 200, 400, 400), (0, 600, 300, 700), (700, 100, 800, 500)
GAPS = {(40, 40, 80, 80): 0.4, (134, 0, 166, 128): 0.98}  # after those crops, in pixels; any other gives 0
MISLEADING, GAPS[100, 100, 180, 180] = (500, 500, 900, 900), -0.98
SCRIPTS = [
    [f"Let me look 🙂  {call(USEFUL)}  ", call(USELESS), RIGHT],
    [RIGHT],
    [call(CONVINCING), call(USELESS), RIGHT],
    [call(USEFUL), WRONG],
]
ONE_PLAIN_STEP = {
    "max_steps": 1,
    "num_generations": 4,
    "per_device_train_batch_size": 4,
    "optim": "sgd",
    "learning_rate": 1.0,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "logging_steps": 1,
}


def planted_gap(conversation):
    said = [getattr(part, "text", "") for part in conversation.messages[-1].parts]
    return 0 if "doubt" in said[0] else max([GAPS.get(view.box, 0) for view in conversation.views], key=abs)


def builder(checkpoint, sample, tmp_path, monkeypatch):
    """A trainer whose rollouts follow `scripts` and whose readings follow `GAPS`. The loss is real."""
    from veg_rl.rewards.grpo.config import VegConfig  # late, for `make test-lowest`
    from veg_rl.rewards.grpo.trainer import VegTrainer

    def build(scripts=SCRIPTS, family="qwen3_vl", dialect=None, samples=None, **settings):
        keywords = {k: settings.pop(k) for k in ("peft_config", "reward_funcs", "held_out") if k in settings}
        model, processor = tiny.load(checkpoint(family))
        args = VegConfig(str(tmp_path / "out"), **ONE_PLAIN_STEP | settings)
        dialect = dialect or small_dialect(tiny.DIALECTS[family])
        trainer = VegTrainer(
            model, args, samples or [sample], dialect, processing_class=processor, **keywords
        )
        if scripts is not None:
            follow(monkeypatch, processor.tokenizer, scripts)
        return trainer

    return build


def follow(monkeypatch, tokenizer, scripts):
    def generate(self, requests):
        turn = sum(isinstance(part, Turn) for m in requests[0].conversation.messages for part in m.parts)
        lines = [script[turn] for script in scripts if turn < len(script)]
        replies = []
        for request, line in zip(requests, lines, strict=True):
            length = len(self._encoder.encode(request.conversation).ids)
            fits = request.max_length is None or length < request.max_length
            stopped = request.stop and line.endswith(request.stop)
            ids = (*tokenizer.encode(line), *([] if stopped else [tokenizer.eos_token_id]))
            replies.append(Completion(line, True, ids, length) if fits else Completion("", False, (), length))
        return replies

    def score(self, requests):
        gaps = [planted_gap(request.conversation) for request in requests]
        leads = [
            [(1 + 3 * abs(g) if option == (g < 0) else 1 - abs(g)) / 4 for option in range(4)] for g in gaps
        ]
        return [Scores(tuple(map(math.log, shares))) for shares in leads]

    monkeypatch.setattr(TransformersBackend, "generate", generate)
    monkeypatch.setattr(TransformersBackend, "score", score)


def rolled_out(trainer):
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer._generate_and_score_completions([trainer.train_dataset[0] for _ in range(4)])


def update(trainer):
    """What one step of plain SGD takes from the weights, which is the gradient."""
    weights = [p for p in trainer.model.parameters() if p.requires_grad]
    before = torch.nn.utils.parameters_to_vector(weights).detach().clone()
    trainer.train()
    return before - torch.nn.utils.parameters_to_vector(weights).detach()


def same(a, b):
    return b.norm() > 1e-3 and (a - b).norm() < 1e-3 * b.norm()


def runs(trainer, batch, row):
    """The row's completion, cut where its mask or advantage changes: (text, in the loss, advantage)."""
    length = batch["completion_mask"][row].sum()
    columns = (batch[key][row, :length].tolist() for key in ("completion_ids", "tool_mask", "advantages"))
    pieces = []
    for token, *marks in zip(*columns, strict=True):
        if not pieces or pieces[-1][1] != marks:
            pieces.append(([], marks))
        pieces[-1][0].append(token)
    return [(trainer.processing_class.decode(ids), *marks) for ids, marks in pieces]


def by_turn(trainer, batch):
    """Each rollout's advantages, one for each turn."""
    rows = zip(batch["advantages"].tolist(), batch["episodes"], strict=True)
    return [[row[span.start - e.completion.start] for span in e.row.sampled] for row, e in rows]
