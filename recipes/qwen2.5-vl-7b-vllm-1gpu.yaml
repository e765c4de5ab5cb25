# Qwen2.5-VL-7B with LoRA, on one GPU of 80 GB.
# vLLM samples the turns on the same GPUs: `pip install -e '.[vllm]'`.
#
#   CUDA_VISIBLE_DEVICES=0 accelerate launch --num_processes 1 recipes/grpo_veg.py \
#       --config recipes/qwen2.5-vl-7b-vllm-1gpu.yaml --dataset_name ITEMS
#
# Status: never run. The settings are a starting point, and the memory that they need is not measured.
model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct
dialect: deepeyes # the tool that DeepEyes trained this model to use
max_calls: 6
max_pixels: 6422528 # 8,192 tokens
max_completion_length: 8192 # crops count
output_dir: runs/qwen2.5-vl-7b-vllm-1gpu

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
rollout_batch_size: 32

use_vllm: true
vllm_mode: colocate
vllm_max_model_length: 18432 # the photo, the text and the completion
vllm_gpu_memory_utilization: 0.4
vllm_enable_sleep_mode: true # the gradient pass gets that memory back
vllm_importance_sampling_mode: token_truncate # the default would mask whole rollouts for small differences

audit_dataset: vstar
logging_steps: 1
save_steps: 10
save_total_limit: 2
