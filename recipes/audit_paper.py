"""Audit the published models on the published benchmarks, and print the paper's tables beside its figures.

    python recipes/audit_paper.py --allow-code [--config YAML]

See docs/audit.md. The same command again resumes.
"""

from pathlib import Path

from veg_rl.cli.experiments import paper

if __name__ == "__main__":
    raise SystemExit(paper(Path(__file__).with_suffix(".yaml")))
