"""The options that show what a model has learned."""

from dataclasses import dataclass

from pulse_train.config.options import Options, option


@dataclass(kw_only=True)
class ValidationOptions(Options):
    """validation"""

    eval_interval: int = option(500, "steps between validations; 0: first and last", minimum=0)
    eval_iters: int | None = option(
        None, "validate on only this many global batches; 0: not at all", minimum=0
    )
    sample_prompts: str | None = option(
        None, "prompts that the model answers at each validation: lines of text, or records", "FILE"
    )
    sample_max_new_tokens: int = option(
        64, "the most tokens in a reply to one of --sample-prompts", minimum=1
    )


@dataclass(kw_only=True)
class EvalReportOptions(Options):
    """the report"""

    worst: int = option(0, "list this many records with the highest loss", minimum=0)
    compare_with: str | None = option(
        None, "a second model, adapter, run or checkpoint to score on the data", "DIR_OR_HUB_ID"
    )
    most_changed: int = option(
        5, "with --compare-with: list this many records whose loss differs most", minimum=0
    )
