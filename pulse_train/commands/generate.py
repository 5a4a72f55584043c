"""`pulse-train generate`: starts any ranks. `evaluation/generate.py` is what they do."""

from pulse_train.config.generate import GenerateConfig
from pulse_train.launch.environment import starts_ranks
from pulse_train.launch.spawn import run_command


def generate(config: GenerateConfig) -> None:
    if config.nproc and starts_ranks(config.nproc):
        run_command("generate", config, config.nproc)
        return
    from pulse_train.evaluation.generate import generate_as_rank

    generate_as_rank(config)
