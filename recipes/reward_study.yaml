# The study of docs/training.md. It has not been run with a large model.
output_dir: runs/reward_study
seeds: [0, 1, 2, 3, 4, 5]

# What every arm shares: any setting of recipes/grpo_veg.py, such as model_name_or_path and dataset_name.
settings: {}

# For several starting models, the settings of each. They take the seeds in turn, so two get three seeds each.
starters: []

# Every arm is a setting of the one trainer. The target compares `default` with `outcome_only`.
# The rivals' weights were chosen on development scenes, for the small starters. They matter a great deal:
# tune them for your own model.
arms:
  default: {}
  outcome_only: {step_weight: 0, stop_weight: 0}
  countercredit: {rival: countercredit, rival_weight: 9, step_weight: 0, stop_weight: 0}
  igpo: {rival: igpo, rival_weight: 3, step_weight: 0, stop_weight: 0}
  hdpo: {rival: hdpo, rival_weight: 0.15, step_weight: 0, stop_weight: 0}
  deepeyes: {rival: deepeyes, rival_weight: 1.5, step_weight: 0, stop_weight: 0}
