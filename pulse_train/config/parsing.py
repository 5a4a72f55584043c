"""Writes a config file."""

import dataclasses

import yaml

from pulse_train.config.options import Options


def to_yaml(config: Options) -> str:
    """Return YAML text that `--config` reads back as the same config."""
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True)
