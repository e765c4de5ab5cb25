"""Train one model on the same data with each reward and several seeds, and compare the results.

    accelerate launch recipes/reward_study.py --model_name_or_path MODEL --dataset_name ITEMS.jsonl

See docs/training.md. With neither a model nor data, it makes its own scenes and two small starters.
The same command again resumes.
"""

from pathlib import Path

from veg_rl.cli.experiments import study

if __name__ == "__main__":
    raise SystemExit(study(Path(__file__).with_suffix(".yaml")))
