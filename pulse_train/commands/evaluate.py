"""`pulse-train eval`: prints the scores of `evaluate`, as text or as JSON."""

import json
import math
import os
from collections.abc import Iterator
from typing import Any

from pulse_train.config.runs import EvalConfig
from pulse_train.errors import TrainingError
from pulse_train.launch.environment import WORKSPACE, process_info
from pulse_train.printing import show
from pulse_train.results import Comparison, RecordScore, Score
from pulse_train.training.api import evaluate


def print_scores(config: EvalConfig) -> None:
    scores = evaluate(config)
    # The ranks of --nproc hand their result to the process that started them.
    if process_info().rank or WORKSPACE in os.environ:
        return
    for score in scores:
        if config.json:
            asked = {"worst": score.worst, "comparison": score.comparison}
            line = score.as_line() | {key: value for key, value in asked.items() if value}
            print(json.dumps(_with_nulls(line), allow_nan=False))
            continue
        show(_summary(score))
        if score.worst:
            show("  highest losses:", *(_row(f"{each['loss']:9.4f}", each) for each in score.worst))
        if score.comparison:
            show(*_comparison(score.comparison))
    _fail_unless_finite(scores, config)


def _with_nulls(value: Any) -> Any:
    """JSON has neither NaN nor infinity, so null stands for them."""
    if isinstance(value, dict):
        return {key: _with_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_nulls(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _fail_unless_finite(scores: list[Score], config: EvalConfig) -> None:
    for score in scores:
        losses = [(config.model, score.loss)]
        if score.comparison:
            losses.append((config.compare_with, score.comparison["other_loss"]))
        for model, loss in losses:
            if not math.isfinite(loss):
                cause = "Its weights may be damaged"
                if config.fp16:
                    cause = "It may overflow in fp16: try --bf16 or --fp32"
                raise TrainingError(f"The loss of {model} on {score.name} is {loss}. {cause}.")


def _summary(score: Score) -> str:
    if score.examples is not None:
        metrics = "".join(f", {k.replace('_', ' ')} {v:.4f}" for k, v in score.metrics.items())
        return f"{score.name}: loss {score.loss:.6f}{metrics}, over {score.examples} examples"
    perplexity = "" if score.weighted else f", perplexity {score.perplexity:.4f}"
    return (
        f"{score.name}: loss {score.loss:.6f}{perplexity}, over "
        f"{score.supervised_tokens} supervised tokens in {score.samples} samples"
    )


def _comparison(found: Comparison) -> Iterator[str]:
    if found["differs"]:
        yield f"  The {found['differs']}s differ, so the two models are scored on different tokens."
    if found["per"] == "record":
        yield "  Losses per token cannot be compared. These are sums over each record's tokens."
    yield (
        f"  loss per {found['per']}: {found['loss']:.6f}, against {found['other_loss']:.6f} for "
        f"{found['other_model']}: {found['difference']:+.6f}"
    )
    left_out = ""
    if found["left_out"]:
        left_out = f"; {found['left_out']} more are left out, as only one model has scored them"
    yield (
        f"  of {found['records']} records, {found['lower']} have a lower loss and "
        f"{found['higher']} a higher one{left_out}"
    )
    if found["most_changed"]:
        yield "  largest differences:"
    for each in found["most_changed"]:
        losses = f"{each['difference']:+9.4f} ({each['other_loss']:.4f} to {each['loss']:.4f})"
        yield _row(losses, each)


def _row(losses: str, record: RecordScore) -> str:
    number = "" if record["record"] == record["line"] else f" (record {record['record']})"
    text = " ".join(record["text"].split())
    return f"  {losses}  {record['file']}:{record['line']}{number}  {text}"
