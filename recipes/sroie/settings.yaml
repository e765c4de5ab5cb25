# The settings of recipes/receipts.py. A file given as --config has the same sections but `short`, and needs only its changes.

items: {teach: 40, train: 80, dev: 32, test: 61} # receipts of each split; null is all

teach: # flags of `veg-rl teach`, for the starter. Its items have a random band as their box
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  use_peft: true
  lora_dropout: 0
  learning_rate: 5.0e-4
  lr_scheduler_type: polynomial
  lr_scheduler_kwargs: {power: 0.5}
  answer_weight: 0.5
  save_steps: 50
  gradient_accumulation_steps: 2
  box_padding: 0
  call_share: 0.8
  miss_share: 0
  direct_share: 0.3

train: # flags of recipes/grpo_veg.py, for every arm
  audit_levels: step # the verdict needs no more, and each level costs minutes of CPU
  survey_depth: 1 # the starter knows one size of crop
  survey_items: 128
  lesson_epochs: 1.2
  lesson_batch_size: 2
  lesson_learning_rate: 5.0e-4
  max_steps: 15
  needless_call_weight: 2 # a fifth of the items need no crop
  num_generations: 8
  per_device_train_batch_size: 8 # one group, which shares a row
  gradient_accumulation_steps: 4
  rollout_batch_size: 64
  learning_rate: 5.0e-5
  lr_scheduler_type: linear
  counterfactuals: 2
  full_probe_every: 32
  gradient_checkpointing: false
  bf16: false # the weights themselves are in bfloat16, if that is fast here
  logging_steps: 1
  save_steps: 5
  report_to: none

short: # what --short changes. Most of its time goes to encoding images, so it takes fewer receipts
  items: {train: 36, dev: 8, test: 40}
  train: {max_steps: 4, rollout_batch_size: 32}

arms: # how many seeds each has, and its changes to `train`. --short runs the recipe's first seed alone
  recipe: {seeds: 3}
  # Its steps take about as much CPU time as the recipe's survey, lessons and steps together.
  outcome_only:
    seeds: 3
    survey: false
    step_weight: 0
    stop_weight: 0
    max_steps: 52
    learning_rate: 2.0e-4
    num_generations: 16
    per_device_train_batch_size: 16
    gradient_accumulation_steps: 2
  # Each of these leaves a part of the recipe out.
  no_lessons: {seeds: 3, lesson_epochs: 0}
  no_process_reward: {seeds: 3, step_weight: 0, stop_weight: 0}
  no_step_credit: {seeds: 3, step_weight: 0}
  all_items: {seeds: 3, choose_items: false}
