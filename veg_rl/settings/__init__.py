"""Every setting, declared once. Nothing heavy is imported here, so that `--help` answers at once."""
