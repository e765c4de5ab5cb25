"""The flags that commands share. Each is a keyword of the function behind it, and a key of --config."""

import json
from argparse import SUPPRESS, Action, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from veg_rl.errors import InputError

Flags = dict[str, dict[str, Any]]
# Listed from the files, because importing their package would slow `--help` down.
_DIALECTS = sorted(path.stem for path in (Path(__file__).parents[1] / "agent" / "dialects").glob("*.yaml"))


class _Once(Action):
    def __call__(self, parser: Any, given: Namespace, value: Any, flag: str | None = None) -> None:
        if self.dest in given:
            raise InputError(f"{flag} is given twice, and takes one source; put the items in one file")
        setattr(given, self.dest, value)


def _numbers(text: str) -> list[int]:
    try:
        return [int(number) for number in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"expected whole numbers such as 0,1,2, not {text!r}") from None


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(parsed := json.loads(text), dict):
            return parsed
    raise ArgumentTypeError("""expected a JSON object such as '{"max_model_len": 32768}'""")


MODEL: Flags = {
    "model": {"metavar": "ID_OR_PATH", "help": "a hub id, a checkpoint's or adapter's folder, a served name"},
    "base_url": {"metavar": "URL", "help": "a vLLM or other OpenAI-style server; key in $VEG_RL_API_KEY"},
    "concurrency": {"type": int, "help": "requests in flight to that server (default 32)"},
    "timeout": {"type": int, "help": "seconds to wait for a reply before asking again (default 1200)"},
    "engine": {"choices": ["transformers", "vllm"], "help": "the local engine (default transformers)"},
    "dtype": {"choices": ["float32", "bfloat16", "float16"], "help": "default: the model's; CPU: float32"},
    "device": {"help": "transformers: cpu, cuda, cuda:1 ... (default: the GPU, if there is one)"},
    "batch_size": {"type": int, "help": "transformers: batch size (default 8; CPU: 4)"},
    "cache_gib": {"type": float, "help": "transformers: cache size (default: half the free GPU; CPU: 2)"},
    "feature_dir": {"metavar": "DIR", "help": "transformers: keep image features here, for later runs"},
    "tensor_parallel_size": {"type": int, "help": "vllm: GPUs to spread the model over"},
    "engine_args": {"type": _json_object, "metavar": "JSON", "help": "vllm: further engine arguments"},
}
DIALECT: Flags = {
    "dialect": {
        "metavar": "NAME_OR_YAML",
        "help": f"{', '.join(_DIALECTS)} or a file (default: the model's)",
    },
    "wording": {"metavar": "PATH", "help": "prompts from a copy of the model's repository, or a YAML file"},
    "coordinates": {
        "metavar": "UNIT",
        "help": "the unit of boxes: a grid size such as 1000, shown_pixels, original_pixels, uncapped_pixels",
    },
    "max_pixels": {"type": int, "help": "the most pixels that the question's image is shown with"},
    "max_calls": {"type": int, "help": "the call limit"},
    "max_turn_tokens": {"type": int, "help": "the most tokens in one turn"},
    "max_tokens": {"type": int, "help": "tokens after the first prompt, observations included"},
    "temperature": {"type": float, "help": "0 is greedy"},
    "top_p": {"type": float},
    "top_k": {"type": int},
    "presence_penalty": {"type": float},
}
THRESHOLDS: Flags = {
    "tau_sat": {"type": float, "help": "a call at a gap above this is saturated (default 0.95)"},
    "epsilon": {"type": float, "help": "a VEG below this counts as none (default 0.01)"},
    "tau_sat_text": {"type": float, "help": "--tau-sat for the likelihood of free text (default 0.9)"},
    "epsilon_text": {"type": float, "help": "--epsilon for free text (default 0.01)"},
}
MOVED_IMAGES: Flags = {"image_root": {"metavar": "DIR", "help": "where to look for images that have moved"}}
REPORT: Flags = {
    **THRESHOLDS,
    **MOVED_IMAGES,
    "page_mb": {"type": int, "help": "size limit of the HTML report, in MB (default 18)"},
}
_ITEMS: Flags = {
    "data": {
        "metavar": "NAME_OR_PATH",
        "action": _Once,
        "help": "vstar, hrbench-4k, hrbench-8k, visualprobe, mme-realworld-lite, zoombench, treebench, "
        "a path or a hub id",
    },
    "image_root": {"metavar": "DIR", "help": "where image paths start (default: the data file's folder)"},
    "encoding": {"metavar": "NAME", "help": "of a text file that is not Unicode, such as cp1252"},
    "limit": {"type": int, "help": "audit only the first N items"},
    "shuffle_options": {"action": BooleanOptionalAction, "help": "default: if the gold keeps one place"},
    "trajectories": {"metavar": "FILE", "help": "probe these rollouts, recorded as OpenAI-style messages"},
    "judge_url": {"metavar": "URL", "help": "a server that judges free text; key in $VEG_RL_JUDGE_API_KEY"},
    "judge_model": {"metavar": "NAME"},
}
_RUN: Flags = {
    "out": {"metavar": "DIR", "help": "the run folder, resumed if it exists (default: runs/MODEL-DATA)"},
    "levels": {"help": "any of policy,trajectory,step (default: all)"},
    "corruptions": {"help": "any of random_crop,noise,blank (default: all)"},
    "survey": {
        "metavar": "DIR",
        "help": "a survey of these items, for aim and adaptiveness with no gold boxes",
    },
    "crops": {"choices": ["model", "gold"], "help": "gold makes the call at each item's boxes"},
    "seed": {"type": int, "help": "of every random draw (default 0)"},
    "seeds": {"type": _numbers, "metavar": "N,N", "help": "one run per seed, and the spread across them"},
    "shard": {"metavar": "I/N", "help": "audit one of N parts of the items, for `merge`"},
    "counterfactuals": {"type": int, "help": "random crops to compare each crop with (default 3)"},
    "look_alike": {"action": BooleanOptionalAction, "help": "also compare it with the most similar region"},
    **THRESHOLDS,
    "skip_check": {"action": BooleanOptionalAction, "help": "continue even if the set-up fails a check"},
}
AUDIT = {"the model": MODEL, "the items": _ITEMS, "the run": _RUN, "the dialect, and changes to it": DIALECT}
SURVEY: dict[str, Flags] = {
    "the model": MODEL,
    "the items": {name: flag for name, flag in _ITEMS.items() if name != "trajectories"}
    | {"limit": {"type": int, "help": "survey only the first N items"}},
    "the run": {
        "out": {"metavar": "DIR", "help": "resumed if it exists (default: runs/MODEL-DATA-survey)"},
        "depth": {"type": int, "help": "the most sizes of crop to try, each half of the last (default 3)"},
        "shard": {"metavar": "I/N", "help": "survey one of N parts of the items, for `merge`"},
        **{name: _RUN[name] for name in ("seed", "tau_sat", "tau_sat_text", "skip_check")},
    },
    "the dialect, and changes to it": {
        name: DIALECT[name] for name in ("dialect", "wording", "coordinates", "max_pixels", "max_tokens")
    },
}

COMPARE: Flags = {
    "accuracy_margin": {"type": float, "help": "allowed drop (default 0.02)"},
    "force": {"action": "store_true", "help": "compare runs that were not measured alike"},
    "steps": {"type": _numbers, "metavar": "N,N", "help": "each run's training step (default: its model's)"},
}
_NOT_FOR_A_CURVE = ("model", "base_url", "concurrency", "timeout", "trajectories", "seeds", "shard")
_FOR_A_CURVE: Flags = {
    "data": _ITEMS["data"] | {"required": True},
    "out": {"metavar": "DIR", "help": "for the audits and the curves, resumed (default: TRAINING/curve)"},
    "starter": {
        "metavar": "ID_OR_PATH",
        "help": "the model at step 0 (default: the one that TRAINING names)",
    },
}
CURVE = {
    "the curve": _FOR_A_CURVE,
    **{
        title: {name: flag for name, flag in own.items() if name not in (*_NOT_FOR_A_CURVE, *_FOR_A_CURVE)}
        for title, own in AUDIT.items()
    },
}

TEACH: dict[str, Flags] = {
    "the model": {
        "model": {"metavar": "ID_OR_PATH", "help": "a hub id, or a checkpoint's or adapter's folder"},
        "out": {"metavar": "DIR", "help": "for the taught model; resumed if it exists"},
        "use_peft": {"action": BooleanOptionalAction, "help": "train a LoRA adapter, not all weights"},
        "dtype": {"choices": ["float32", "bfloat16", "float16", "auto"], "help": "default float32"},
        "feature_dir": {"metavar": "DIR", "help": "cache a frozen vision encoder's features here"},
    },
    "the lessons": {
        "data": _ITEMS["data"] | {"help": "a survey's items.jsonl, or items with gold `boxes`"},
        "trajectories": {"metavar": "FILE", "help": "teach these OpenAI-style conversations instead"},
        "image_root": _ITEMS["image_root"],
        "encoding": _ITEMS["encoding"],
        "limit": {"type": int, "help": "take only the first N items"},
        "call_share": {"type": float, "help": "with no survey: how often it calls (default 0.75)"},
        "miss_share": {"type": float, "help": "how often those begin with a miss (default 0.2)"},
        "direct_share": {"type": float, "help": "how often it is also taught with no tool (default 0.5)"},
        "box_padding": {"type": float, "help": "margin, as a share of the box's sides (default 0.25)"},
        "box_jitter": {"type": float, "help": "0 centres the box, 1 lets it reach the edge (default 0.5)"},
        "min_crop": {"type": float, "nargs": 2, "help": "minimum width, height shares (default 0.1 0.1)"},
        "conversations": {"action": BooleanOptionalAction, "help": "write them to --out, and train nothing"},
    },
    "the training": {
        "max_steps": {"type": int, "help": "default: one pass over the items"},
        "learning_rate": {"type": float, "help": "default 2e-4 for an adapter, and 1e-5 otherwise"},
        "seed": {"type": int, "help": "of every random draw (default 42)"},
    },
    "the dialect": {name: DIALECT[name] for name in ("dialect", "wording", "max_calls", "max_pixels")},
}

_GATE: Flags = {"gate": {"metavar": "DIR", "required": True, "help": "the folder from `gate train`"}}
GATE_TRAIN: Flags = {
    "out": {"metavar": "DIR", "required": True, "help": "the gate's folder"},
    "budget": {"type": float, "help": "the accuracy that it may lose, as a fraction (default 0.02)"},
    "seed": {"type": int, "help": "seed of the split by image (default 0)"},
}
GATE_EVAL: Flags = {
    **_GATE,
    "data": _ITEMS["data"] | {"required": True},
    "out": {"metavar": "DIR", "help": "for the figures and the plot (default: runs/GATE-MODEL-DATA)"},
    "limit": {"type": int, "help": "measure only the first N items"},
    **{
        name: _ITEMS[name]
        for name in ("image_root", "encoding", "shuffle_options", "judge_url", "judge_model")
    },
    **{name: _RUN[name] for name in ("seed", "skip_check")},
}
GATE_SERVE: Flags = {
    **_GATE,
    "base_url": {"metavar": "URL", "required": True, "help": "the upstream; key in $VEG_RL_API_KEY"},
    "host": {"help": "default 127.0.0.1; $VEG_RL_GATE_KEY is a key that clients must send"},
    "port": {"type": int, "help": "default 8001; 0 takes a free one"},
    "dialect": {"metavar": "NAME_OR_YAML", "help": "how the agent calls and answers (default: the gate's)"},
    "model": {
        "metavar": "NAME",
        "help": "what the upstream calls the gate's model (default: as the gate does)",
    },
    "open_to_all": {"action": "store_true", "help": "listen beyond this machine with no key"},
    "shadow": {"action": "store_true", "help": "log each decision, and pass every request on"},
    "max_body_mb": {"type": int, "help": "larger requests get 413 (default 128)"},
}


def add_command(commands: Any, name: str, run: Callable[[Namespace], int], help: str) -> Any:
    parser = commands.add_parser(name, help=help)
    parser.set_defaults(run=run)
    return parser


def add_json_flag(*parsers: Any) -> None:
    for parser in parsers:
        parser.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else")


def add_comparison_flags(parser: Any) -> None:
    add_flags(parser, COMPARE)
    label = "a run's label, once for each run (default: the end of its path)"
    parser.add_argument("--name", dest="names", action="append", metavar="TEXT", default=SUPPRESS, help=label)


def add_code_flags(parser: Any) -> None:
    """These let code run, so they are never keys of a --config file."""
    parser.add_argument("--allow-code", action="store_true", help="run the model's Python, in a sandbox")
    parser.add_argument(
        "--tool",
        dest="tools",
        action="append",
        metavar="NAME=FILE.py:FUNCTION",
        help="offer a function from a crop to text or an image as a further tool; repeatable",
    )


def add_flags(parser: Any, flags: Flags) -> None:
    for name, options in flags.items():
        metavar = {int: {"metavar": "N"}, float: {"metavar": "X"}}.get(options.get("type", str), {})
        parser.add_argument(f"--{name.replace('_', '-')}", default=SUPPRESS, **metavar, **options)


def given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names if name in args}


def show(args: Namespace, result: dict[str, Any], as_text: Callable[[dict[str, Any]], str]) -> int:
    print(json.dumps(result, indent=2) if args.json else as_text(result))
    return 0


def text_flags(sections: Mapping[str, Flags]) -> set[str]:
    """The flags whose value is any text, such as a path or a name."""
    every = {name: flag for section in sections.values() for name, flag in section.items()}
    return {name for name, flag in every.items() if "type" not in flag and flag.get("action", _Once) is _Once}


def as_flags(content: Mapping[str, Any], known: Collection[str]) -> Iterator[str]:
    """A YAML file's keys and values, as they would be typed."""
    for key, value in content.items():
        flag = key.replace("_", "-")
        if flag == "allow-code":
            raise InputError("a file cannot allow a model's code to run; give --allow-code")
        if flag in ("tool", "tools"):
            raise InputError("a file cannot name code to run; give --tool")
        if key.replace("-", "_") not in known:
            raise InputError(f"unknown key `{key}`")
        match value:
            case bool():
                yield f"--{flag}" if value else f"--no-{flag}"
            case list():
                yield f"--{flag}={','.join(map(str, value))}"
            case dict():
                yield f"--{flag}={json.dumps(value, default=str)}"
            case _ if value is not None:
                yield f"--{flag}={value}"
