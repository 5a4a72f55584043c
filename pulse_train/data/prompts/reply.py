"""A reply that a model has sampled."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class GeneratedReply:
    """One reply to a prompt, as text, as a message and as tokens."""

    #: All that the model wrote before its end token or a stop string, special tokens included.
    text: str
    #: The same as an assistant's message: `content`, and any `reasoning_content` and `tool_calls`.
    message: dict[str, Any]
    #: The sampled tokens, with the end token.
    ids: list[int]
    #: Of each token, at the sampling temperature (1 if greedy) and before top-k, top-p and min-p.
    log_probs: list[float]
    #: "stop" if the model or a stop string ended the reply, and "length" if it was cut off.
    finish_reason: Literal["stop", "length"]
    #: The tokens that the model continued.
    prompt_ids: list[int] = field(default_factory=list, repr=False)
