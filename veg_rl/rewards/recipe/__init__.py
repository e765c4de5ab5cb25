"""The recipe: audit, train, audit again and compare, from flags or a YAML file."""

from veg_rl.rewards.versions import check_versions

check_versions()
