"""Turns the text of a sample, and the places of its replies, into tokens and flags."""

from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from pulse_train.data.templates.base import (
    EXCHANGE,
    TRAINED,
    EncodedSample,
    RenderedSample,
    common_length,
)
from pulse_train.data.templates.chat_messages import Chat
from pulse_train.data.templates.dialect import GIVEN_PARTS
from pulse_train.data.templates.probing import USER_PROBE
from pulse_train.data.templates.rendering import Message
from pulse_train.data.templates.reply_finder import ReplyFinder
from pulse_train.data.tokenization.tokenizer import Ids, Tokenizer


@dataclass
class SampleText:
    """The first `count` messages as text, with the character ranges that are trained."""

    text: str
    count: int
    spans: list[tuple[int, int]] = field(default_factory=list)


def to_rendered_sample(
    tokenizer: Tokenizer, finder: ReplyFinder, chat: Chat, sample: SampleText
) -> RenderedSample:
    """Prepare to convert character positions into token positions.

    The text between special tokens is tokenized separately. So a position's token is found
    by tokenizing only the text from the special token before it.
    """
    text = sample.text
    needs_marker = tokenizer.needs_marker
    exchanges = _exchange_starts(finder, chat, sample)
    matches = tokenizer.marker_pattern.finditer(text)
    markers = [match.span() for match in matches if needs_marker[int(match[1])]]
    ends = [stop for _, stop in markers]
    positions = [*exchanges, *(position for span in sample.spans for position in span)]
    marker_counts = [bisect_right(ends, position) for position in positions]
    # Most of these texts are the same few words, such as the header of a reply.
    prefixes = [
        text[markers[count - 1][0] if count else 0 : position]
        for count, position in zip(marker_counts, positions, strict=True)
    ]
    head, body = "", text
    # The text before the user's first words is often shared with other records.
    question = next((m["content"] for m in chat.messages if m["role"] == "user"), "")
    markers_before = bisect_right(ends, text.find(question.strip()))
    if markers_before:
        # Both parts get the last of those markers, so that they are tokenized as in the whole.
        marker_start, marker_stop = markers[markers_before - 1]
        head, body = text[:marker_stop], text[marker_start:]

    def finish(head_ids: Ids, *parts: Ids) -> EncodedSample:
        *prefix_ids, body_ids = parts
        ids = np.concatenate([head_ids[:-1], body_ids], dtype=body_ids.dtype)
        # Each position's token is at its special token, plus the tokens of its prefix.
        specials = [0, *needs_marker[ids].nonzero()[0].tolist()]
        token_positions = [
            specials[count] + common_length(prefix, ids[specials[count] :])
            for count, prefix in zip(marker_counts, prefix_ids, strict=True)
        ]
        flags = bytearray(len(ids))
        spans = token_positions[len(exchanges) :]
        for start, stop in zip(spans[::2], spans[1::2], strict=True):
            flags[start:stop] = bytes([TRAINED]) * (stop - start)
        for start in token_positions[: len(exchanges)]:
            if start < len(ids):
                flags[start] |= EXCHANGE
        return EncodedSample(ids, flags)

    return RenderedSample([head, *prefixes], [body], finish)


def _with_probe(message: Message) -> Message:
    """Put the probe before the first word of the content, and of its first part."""

    def probed(text: str) -> str:
        words = text.lstrip()
        return text.removesuffix(words) + USER_PROBE + words

    message = message | {"content": probed(message["content"])}
    parts = message.get(GIVEN_PARTS)
    if parts:
        message[GIVEN_PARTS] = [parts[0] | {"text": probed(parts[0].get("text", ""))}, *parts[1:]]
    return message


def _exchange_starts(finder: ReplyFinder, chat: Chat, sample: SampleText) -> list[int]:
    """Find where each exchange starts in the text. Return [] for one, or if it is unclear."""
    probed = []
    answered = True
    count = 0
    for message in chat.messages[: sample.count]:
        if message["role"] == "user" and answered:
            message = _with_probe(message)
            answered = False
            count += 1
        elif message["role"] == "assistant":
            answered = True
        probed.append(message)
    if count < 2:
        return []
    parts = finder.renderer.render(probed, chat.tools).split(USER_PROBE)
    if "".join(parts) != sample.text and probed[-1]["role"] == "assistant":
        text = finder.last_reply(probed, chat.tools).text
        parts = text.split(USER_PROBE)
    if "".join(parts) != sample.text or len(parts) < 2:
        return []
    starts = list(accumulate(map(len, parts[:-1])))
    user_prefix = finder.behavior.user_prefix.rstrip()
    if finder.behavior.user_handover:
        # The token that opens the user's turn is a label, so it must stay with its reply.
        return starts
    if not user_prefix or not all(user_prefix in part for part in parts[:-1]):
        return starts
    if not parts[0].rstrip().endswith(user_prefix):
        # Llama 2 keeps the system message inside the first turn, which must then be repeated.
        return starts
    return [sample.text.rindex(user_prefix, 0, start) for start in starts]
