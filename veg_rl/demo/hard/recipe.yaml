# The recipe's settings for the harder scenes' starter, which every arm of the study shares.
use_cpu: true
max_steps: 280
num_generations: 8
per_device_train_batch_size: 64
rollout_batch_size: 128
learning_rate: 7.0e-4
warmup_steps: 0.1
lr_scheduler_type: linear
counterfactuals: 2
gradient_checkpointing: false
logging_steps: 8
save_strategy: "no"
report_to: none
audit_levels: trajectory,step
