import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def plots(request):
    """Drawing takes a second for each of hundreds of audits, so only a module that sets PLOTS gets any."""
    with pytest.MonkeyPatch.context() as patch:
        if not getattr(request.module, "PLOTS", False):
            patch.setattr("veg_rl.audit.render.pages.charts.Chart.svg", lambda _: "")
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a small model with random weights, of the family asked for."""
    import tiny

    folders = {}

    def folder(family="qwen3_vl"):
        if family not in folders:
            folders[family] = tiny.save(family, tmp_path_factory.mktemp(family))
        return folders[family]

    return folder


@pytest.fixture
def veg_rl(capsys, tmp_path, monkeypatch):
    """Type a command in an empty folder, and get its exit code, output and errors."""
    from veg_rl.cli import main

    monkeypatch.chdir(tmp_path)

    def veg_rl(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        return code, *capsys.readouterr()

    return veg_rl


@pytest.fixture
def bubblewrap(tmp_path):
    from veg_rl import InputError
    from veg_rl.sandbox import Sandbox

    try:
        Sandbox(tmp_path)
    except InputError as error:
        (pytest.fail if os.environ.get("VEG_RL_REQUIRE_SANDBOX") else pytest.skip)(str(error))


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    from scripted import make_samples

    return make_samples(tmp_path_factory.mktemp("items"), ["uses"])[0]


@pytest.fixture
def can_train():
    """The audit also runs on libraries that are too old to train with, as in `make test-lowest`."""
    pytest.importorskip("transformers", "5.17")


@pytest.fixture
def build(can_train, checkpoint, sample, tmp_path, monkeypatch):
    """Makes trainers with scripted rollouts."""
    from training import builder

    return builder(checkpoint, sample, tmp_path, monkeypatch)
