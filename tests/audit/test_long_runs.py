"""However an audit is broken up, its figures are those of an unbroken one."""

import json
import random
import resource
import subprocess
import sys
import time
from itertools import count

import pytest
from scripted import KINDS, Planted, make_samples, small_dialect, write_items
from servers import HttpError, serving
from speakers import Fixed, Speaker

from veg_rl import InputError
from veg_rl.audit import AuditSettings, merge, report, run_audit, run_seeds
from veg_rl.audit.store.folder import Run
from veg_rl.backends.remote import endpoint


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    folder = tmp_path_factory.mktemp("items")
    (folder / "small.yaml").write_text(
        "format_version: 1\nextends: qwen3-vl\nimages: {overview: {min_pixels: 1}, crop: {min_pixels: 1}}"
    )
    flags = {
        "data": write_items(folder, KINDS * 3),
        "dialect": folder / "small.yaml",
        "corruptions": "random_crop",
    }
    common = [f"--{name}={value}" for name, value in flags.items()]
    return lambda server, out, *more: [
        "audit",
        "--model=m",
        "--max-calls=4",
        f"--base-url={server.url}",
        f"--out={out}",
        *common,
        *more,
    ]


@pytest.fixture(scope="module")
def unbroken(words, tmp_path_factory):
    from veg_rl.cli import main

    out = tmp_path_factory.mktemp("run")
    with serving(Speaker()) as server:
        assert main(words(server, out)) == 0
    return figures(out)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_WAIT", 0.001)


def figures(folder):
    """All but the tokens spent, which count work that was done twice."""
    return json.loads((folder / "summary.json").read_text()) | {"usage": None}


def start(words, **options):
    program = "import sys; from veg_rl.cli import main; sys.exit(main())"
    return subprocess.Popen([sys.executable, "-c", program, *words], stdout=subprocess.DEVNULL, **options)


@pytest.mark.slow
def test_killed_at_20_random_moments(words, unbroken, veg_rl, tmp_path):
    rng, kept = random.Random(0), []
    with serving(Speaker()) as server:
        for kill in range(20):
            process = start(
                words(server, tmp_path, f"--concurrency={rng.randint(1, 3) if kill < 19 else 32}"),
                stderr=subprocess.DEVNULL,
            )
            moment = len(server.requests) + rng.randrange(45)
            # The last blow falls while the report is being written.
            while len(server.requests) <= moment if kill < 19 else not (tmp_path / "summary.json").exists():
                assert process.poll() is None
                time.sleep(0.002)
            time.sleep(rng.random() * 0.02)
            process.kill()
            assert process.wait() == -9
            kept.append(len(Run.open(tmp_path).records) if (tmp_path / "run.json").exists() else 0)
        assert veg_rl(*words(server, tmp_path))[0] == 0
    assert kept == sorted(kept) and len(set(kept)) > 5
    assert figures(tmp_path) == unbroken and (tmp_path / "records.jsonl").read_text().count("\n") == 30


def test_a_full_disk(words, unbroken, veg_rl, tmp_path):
    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    with serving(Speaker()) as server:
        process = start(
            words(server, tmp_path, "--concurrency=2"),
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=little_room,
        )
        _, said = process.communicate()
        assert process.returncode == 1 and "Make room" in said and "Traceback" not in said
        assert (tmp_path / "records.jsonl").stat().st_size == 30_000 and Run.open(tmp_path).records
        assert veg_rl(*words(server, tmp_path))[0] == 0
    assert figures(tmp_path) == unbroken


def test_a_server_that_fails_a_tenth_of_its_requests(words, unbroken, veg_rl, tmp_path):
    rng, faults = random.Random(0), []

    def fail():
        faults.append(kind := rng.choice([429, 500, 502, 503, "drop"]) if len(faults) != 5 else "hang")
        if kind == "hang":
            time.sleep(3.5)
        raise HttpError(kind) if isinstance(kind, int) else ConnectionResetError

    with serving(Speaker()) as server:
        handle = server.handle
        server.handle = lambda *request: fail() if rng.random() < 0.1 else handle(*request)
        assert veg_rl(*words(server, tmp_path, "--timeout=3", "--concurrency=4"))[0] == 0
    assert figures(tmp_path) == unbroken and len(set(faults)) == 6


def test_a_server_that_stays_dead_stops_the_run_with_advice(words, unbroken, veg_rl, tmp_path):
    honest, replies = Speaker(), count()

    def reply(chat):
        if next(replies) == 100:
            server.stop()
        return honest.reply(chat)

    with serving(Fixed(reply, honest.next_token)) as server:
        code, _, said = veg_rl(*words(server, tmp_path, "--concurrency=2"))
    assert code == 1 and "has stopped answering" in said and "the same command resumes" in said
    with serving(honest) as server:
        assert Run.open(tmp_path).records and veg_rl(*words(server, tmp_path))[0] == 0
    assert figures(tmp_path) == unbroken


@pytest.mark.parametrize("first", [0, 1])
def test_shards_counted_from_0_or_from_1(words, unbroken, veg_rl, tmp_path, first):
    shards = [tmp_path / str(index) for index in range(first, first + 3)]
    with serving(Speaker()) as server:
        for shard in shards:
            code, text, _ = veg_rl(*words(server, shard, f"--shard={shard.name}/3"))
            assert code == 0 and "Items: 10." in text and "only shard" in text and "unfinished" not in text
    for _ in range(2):
        assert veg_rl("merge", *reversed(shards), "--out", tmp_path / "all")[0] == 0
        assert figures(tmp_path / "all") == unbroken
        assert Run.open(tmp_path / "all").usage["prompt_tokens"] == sum(
            Run.open(s).usage["prompt_tokens"] for s in shards
        )


@pytest.fixture
def audit(tmp_path):
    samples = make_samples(tmp_path / "items", KINDS)

    def audit(name, shard=None, seed=0, **model):
        settings = AuditSettings(levels="step", seed=seed)
        run_audit(
            Planted(jitter=0.3, **model),
            samples,
            tmp_path / name,
            settings,
            dialect=small_dialect(),
            shard=shard,
        )
        return tmp_path / name

    audit.samples = samples
    return audit


def test_a_merge_of_the_wrong_folders_is_refused(audit, tmp_path):
    first, second = audit("a", "0/2"), audit("b", "1/2")
    for shards, cause in [
        ([first], "missing: shard 1/2"),
        ([first, second, first], "given twice: shard 0/2"),
        ([first, audit("c", "1/2", seed=1)], r"settings\.seed"),
        ([first, audit("d", "1/3")], "number of shards"),
        ([first, audit("e")], "not a shard"),
    ]:
        with pytest.raises(InputError, match=cause):
            merge(shards, tmp_path / "all")
    assert not (tmp_path / "all").exists()
    for shard, cause in [("1/2", r"shard\.index"), ("3/2", "I/N"), ("0/0", "I/N"), ("0/11", "cannot fill")]:
        with pytest.raises(InputError, match=cause):
            audit("a", shard)


def test_a_merged_run_keeps_its_failures_and_resumes_as_a_whole_one(audit, tmp_path):
    shards = [audit(str(index), f"{index}/2", failing=frozenset({3})) for index in range(2)]
    assert merge(shards, tmp_path / "all")["errors"] == 1
    assert figures(audit("all")) == figures(audit("unbroken"))


def test_shards_of_several_seeds(audit, tmp_path):
    def run(name, **options):
        settings = AuditSettings(levels="step")
        return run_seeds(
            Planted(jitter=0.3),
            audit.samples,
            tmp_path / name,
            [0, 1],
            settings,
            dialect=small_dialect(),
            **options,
        )

    run("a", shard="0/2")
    run("b", shard="1/2")
    assert merge([tmp_path / "a", tmp_path / "b"], tmp_path / "all") == run("unbroken")


@pytest.mark.parametrize(
    "tail", [b'{"sample": {"id": "to', b'{"sample": {"id": "to\n', b"\0" * 4096, b'{"a": "\xf0\x9f']
)
def test_a_torn_last_line_is_no_record(audit, tail):
    whole = figures(folder := audit("run"))
    lines = (folder / "records.jsonl").read_bytes().splitlines(keepends=True)
    (folder / "records.jsonl").write_bytes(b"".join(lines[:4]) + tail)
    assert report(folder)["n"] == 4 and figures(audit("run")) == whole
