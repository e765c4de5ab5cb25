"""The cold start: supervised training that teaches a model a dialect. It imports TRL."""

from veg_rl.rewards.versions import check_versions

check_versions()

from veg_rl.rewards.teaching.course import teach  # noqa: E402

__all__ = ["teach"]
