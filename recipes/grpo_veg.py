"""Audit a model, train it with the VEG reward in TRL's GRPO, and audit it again.

    accelerate launch recipes/grpo_veg.py --model_name_or_path MODEL --dataset_name ITEMS.jsonl

Settings come from TRL's flags and from `--config YAML`, such as those beside this file; see docs/training.md.
With neither a model nor data, it makes the demo's starter and trains that.
"""

from veg_rl.cli.recipe import main

if __name__ == "__main__":
    raise SystemExit(main())
