"""What teaching and the recipe share: their flags' parser, the starter, the output folder and progress."""

from veg_rl.rewards.versions import check_versions

check_versions()
