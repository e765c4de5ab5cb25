# Qwen2.5-VL-7B with all weights trained by verl, on eight GPUs of 80 GB. See docs/other-trainers.md.
#
#   veg-rl to-verl --data ITEMS --out runs/verl-items
#   python -m verl.trainer.main_ppo --config-path "$PWD/recipes/verl" --config-name qwen2.5-vl-7b-8gpu.yaml
#
# Status: it composes and passes verl's checks, and has never been trained with. The settings are a starting point, and
# the memory that they need is not measured.
hydra:
  searchpath: [pkg://verl.trainer.config]
defaults: [ppo_trainer, _self_]

algorithm:
  adv_estimator: veg
  veg:
    dialect: deepeyes # the tool that DeepEyes trained this model to use
    max_calls: 6
    max_pixels: 2007040 # 2,560 tokens, so that the question fits max_prompt_length
    step_weight: 2.0

data:
  train_files: runs/verl-items/train.parquet
  val_files: runs/verl-items/held_out.parquet
  train_batch_size: 32 # items a step
  val_batch_size: 32 # verl would otherwise hold the pixels of all held-out items at once
  max_prompt_length: 4096
  max_response_length: 8192 # crops count

actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-VL-7B-Instruct
  actor:
    strategy: fsdp2
    ppo_mini_batch_size: 32 # one update a step
    use_dynamic_bsz: true
    ppo_max_token_len_per_gpu: 16384 # at least the longest rollout
    optim:
      lr: 1.0e-6
      lr_warmup_steps: 10
  rollout:
    name: vllm
    logprobs_mode: raw_logprobs
    n: 8
    tensor_model_parallel_size: 1
    max_model_len: 32768 # the probe also reads after the crops of a rollout that ends at the call limit
    agent:
      default_agent_loop: veg

critic:
  enable: false

trainer:
  v1:
    trainer_mode: veg
  nnodes: 1
  n_gpus_per_node: 8
  total_training_steps: 300
  total_epochs: ${trainer.total_training_steps} # verl also stops at these, 30 by default, however small the data
  test_freq: 25
  save_freq: 25
  max_actor_ckpt_to_keep: 2
  logger: [console]
  project_name: veg-rl
  experiment_name: qwen2.5-vl-7b-8gpu
  default_local_dir: runs/verl-qwen2.5-vl-7b-8gpu
