"""Recognizes a record whose text a chat template has already written.

A special token in a text is trained as letters. That is right for a text that only mentions one,
and wrong for a rendered text, which has them where a template puts them: at its start and its end.
"""

import re
from collections.abc import Collection

from pulse_train.data.formats.conversation import BadRecord, Conversation, Document, Role
from pulse_train.data.templates.reasoning import split_think_block
from pulse_train.data.tokenization.tokenizer import Tokenizer

ALREADY_RENDERED = "already_rendered"
#: How the chat templates of most families mark turns. This tokenizer need not know these tokens.
_TURN_MARK = re.compile(r"<[|\uff5c][\w▁]+[|\uff5c]?>|<(?:start|end)_of_turn>|\[/?INST\]")
_ANY_BOS = re.compile(r"\s*(?:<s>|<bos>)?\s*")
MESSAGES_REMEDY = (
    'write plain messages, with any reasoning in "reasoning_content" and calls in "tool_calls", '
    'or give the rendered text as "prompt" and "completion" with --parse-special-tokens'
)


def refuse_rendered(
    record: Conversation | Document, tokenizer: Tokenizer, stop_ids: Collection[int]
) -> None:
    """Raise `BadRecord` if a prompt, a reply or a text is rendered."""
    if isinstance(record, Document):
        first, last = record.parts[0], record.parts[-1]
        token = _opening_token(first, tokenizer) or _end_token(last, tokenizer, stop_ids)
        if token:
            raise _refusal(token, "--parse-special-tokens reads them as tokens")
        return
    for turn in record.turns:
        has_token = tokenizer.special_pattern.search(turn.text)
        if not has_token and not turn.text.lstrip().startswith(("<", "[")):
            continue
        if turn.role is Role.USER:
            token = _opening_token(turn.text, tokenizer) or _other_familys_token(turn.text)
        elif turn.role is Role.ASSISTANT:
            block = split_think_block(turn.text)
            text = block.text if block else turn.text
            token = _opening_token(text, tokenizer) or _end_token(text, tokenizer, stop_ids)
        else:
            continue
        if token:
            raise _refusal(token, MESSAGES_REMEDY)


def _opening_token(text: str, tokenizer: Tokenizer) -> str | None:
    """The special token with which the text starts, if another one follows."""
    first = tokenizer.special_pattern.match(text.lstrip())
    if not first:
        return None
    # No template writes these, and texts such as WikiText's have them in place of words.
    pretrained = tokenizer.pretrained
    placeholders = {pretrained.unk_token, pretrained.mask_token, pretrained.pad_token}
    placeholders -= {pretrained.bos_token, pretrained.eos_token}
    tokens = [each for each in tokenizer.special_pattern.findall(text) if each not in placeholders]
    is_html = tokens == ["<s>", "</s>"] and not text.rstrip().endswith("</s>")
    if first[0] in placeholders or len(tokens) < 2 or is_html:
        return None
    return first[0]


def _other_familys_token(text: str) -> str | None:
    """The turn mark of another model family with which the text starts, if a second one follows."""
    first = _TURN_MARK.match(text, _ANY_BOS.match(text).end())  # type: ignore[union-attr]
    return first[0] if first and _TURN_MARK.search(text, first.end()) else None


def _end_token(text: str, tokenizer: Tokenizer, stop_ids: Collection[int]) -> str | None:
    """The end token that closes the text. After a space, it is rather a word of a sentence."""
    text = text.rstrip()
    for id in (*stop_ids, tokenizer.eos_id):
        token = tokenizer.specials.get(id)
        if token and text.endswith(token.content) and text != token.content:
            is_html = token.content == "</s>" and text.find("<s>", 1) > 0
            if not is_html and not text.endswith(f" {token.content}"):
                return token.content
    return None


def _refusal(token: str, remedy: str) -> BadRecord:
    return BadRecord(
        ALREADY_RENDERED,
        f"the text is already rendered, and special tokens such as {token} would be trained as "
        f"letters; {remedy}",
    )
