# Qwen2.5-VL-7B with QLoRA, on one GPU of 24 GB. It needs `pip install '.[qlora]'`.
#
#   CUDA_VISIBLE_DEVICES=0 accelerate launch --num_processes 1 recipes/grpo_veg.py \
#       --config recipes/qwen2.5-vl-7b-qlora-24gb.yaml --dataset_name ITEMS
#
# Status: never run. For prompts of 1,700 tokens the recipe forecasts 9.4 GiB if each rollout makes one call, and
# 21.4 GiB if all eight use their whole budget. Of that, 6.7 GiB are weights. The vision encoder's work is not counted.
model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct
dialect: deepeyes # the tool that DeepEyes trained this model to use
max_calls: 3
max_pixels: 1003520 # 1,280 tokens
max_completion_length: 3072 # crops count
output_dir: runs/qwen2.5-vl-7b-qlora-24gb

dtype: bfloat16
bf16: true
gradient_checkpointing: true
load_in_4bit: true
use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0.0 # rollouts are sampled without dropout
learning_rate: 1.0e-5
lr_scheduler_type: constant_with_warmup
warmup_steps: 10

max_steps: 300
num_generations: 8
per_device_train_batch_size: 8 # one group, whose prompt is computed once
gradient_accumulation_steps: 4 # 4 items a step
rollout_batch_size: 8
cache_gib: 3

audit_dataset: vstar
logging_steps: 1
save_steps: 10
save_total_limit: 2
