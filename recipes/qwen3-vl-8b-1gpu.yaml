# Qwen3-VL-8B with LoRA, on one GPU of 80 GB.
#
#   CUDA_VISIBLE_DEVICES=0 accelerate launch --num_processes 1 recipes/grpo_veg.py \
#       --config recipes/qwen3-vl-8b-1gpu.yaml --dataset_name ITEMS
#
# Status: never run. The settings are a starting point, and the memory that they need is not measured.
model_name_or_path: Qwen/Qwen3-VL-8B-Instruct
dialect: qwen3-vl
max_calls: 6
max_pixels: 8388608 # 8,192 tokens
max_completion_length: 8192 # crops count
output_dir: runs/qwen3-vl-8b-1gpu

dtype: bfloat16
bf16: true
gradient_checkpointing: true
use_peft: true
lora_r: 32
lora_alpha: 64
lora_dropout: 0.0 # rollouts are sampled without dropout
learning_rate: 1.0e-5
lr_scheduler_type: constant_with_warmup
warmup_steps: 10

max_steps: 300
num_generations: 8
per_device_train_batch_size: 8 # one group, whose prompt is computed once
gradient_accumulation_steps: 4 # 4 items a step
rollout_batch_size: 32 # all of a GPU's rollouts decode together

audit_dataset: vstar
logging_steps: 1
save_steps: 10
save_total_limit: 2
