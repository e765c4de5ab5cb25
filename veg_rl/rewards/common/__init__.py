"""What teaching and GRPO share: flags, the starter, the forward pass, sharding, saving and progress."""

from veg_rl.rewards.versions import check_versions

check_versions()
