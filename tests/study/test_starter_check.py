"""A starter that has not learned to use its crops is taught again."""

import pytest
from scripted import Planted, make_samples, small_dialect

from veg_rl import BackendError
from veg_rl.audit import Model
from veg_rl.demo import from_scratch


def teaching(tmp_path, monkeypatch, figures):
    seeds = []

    def teach(folder, seed):
        folder.mkdir()
        (folder / "seed").write_text(str(seed))
        seeds.append(seed)

    monkeypatch.setattr(from_scratch, "_share_read", lambda *_: figures[len(seeds) - 1][0])
    monkeypatch.setattr(from_scratch, "_gain_from_the_tool", lambda *_: figures[len(seeds) - 1][1])
    from_scratch.teach_until_it_looks(tmp_path / "starter", teach, [], 7)
    return seeds


def test_the_first_that_both_reads_and_gains_is_kept(tmp_path, monkeypatch, caplog):
    seeds = teaching(tmp_path, monkeypatch, [(0.99, 0.02), (0.74, 0.2), (0.97, 0.3), (1, 0.9)])
    assert seeds[0] == 7 and len(set(seeds)) == 3
    assert (tmp_path / "starter/seed").read_text() == str(seeds[-1])
    assert caplog.text.count("discarded") == 2 and "+2 points" in caplog.text and "74%" in caplog.text


def test_none_is_kept_if_none_passes(tmp_path, monkeypatch):
    with pytest.raises(BackendError, match="20 attempts"):
        teaching(tmp_path, monkeypatch, [(0.25, 0)] * 20)
    assert not (tmp_path / "starter").exists()


def test_the_share_read_is_that_of_right_readings_after_the_right_crop(tmp_path, monkeypatch):
    samples = make_samples(tmp_path, ["uses", "uses", "knows", "ignores", "misled"])
    monkeypatch.setattr(Model, "dialect", lambda _: small_dialect())
    assert from_scratch._share_read(Model(Planted()), samples) == 3 / 5  # with no crop it would be 2 / 5
