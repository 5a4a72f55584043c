"""Tokenizes a long text in windows, because a tokenizer takes 160 bytes for each character.

Two windows overlap, and are joined in the middle of a stretch in which they give the same tokens.
The edge of a window changes only the tokens near it, so the ids are those of the whole text.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

from pulse_train.errors import UserError

#: A text with more characters than this is tokenized in windows of this size.
WINDOW = 1 << 18
#: The length of the stretch that must agree. It is as far from the edge of either window.
_STRETCH = 1 << 10
#: In a long run of one letter, the tokens depend on where the window starts. So several are tried.
_STARTS = 128
#: A window that cannot be joined to the next one is doubled, up to this size.
MAX_WINDOW = 1 << 22


class _Window(NamedTuple):
    """The tokens of the characters `start` up to `stop` of a long text."""

    start: int
    stop: int
    encoding: Any

    def token_at(self, position: int) -> int:
        """The index of the first token that starts at this character of the text, or later."""
        return bisect_left(range(len(self.encoding)), position, key=self.start_of)

    def start_of(self, token: int) -> int:
        return self.start + self.encoding.token_to_chars(token)[0]

    def tokens_between(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The position and the id of each token that starts in this stretch."""
        first, last = self.token_at(start), self.token_at(stop)
        ids = self.encoding.ids[first:last]
        return list(zip(map(self.start_of, range(first, last)), ids, strict=True))


def ids_in_windows(backend: Any, text: str) -> Iterator[list[int]]:
    """Yield consecutive parts of the ids that the `tokenizers` backend gives for `text`."""

    def encode(start: int, stop: int) -> _Window:
        return _Window(start, stop, backend.encode(text[start:stop], add_special_tokens=False))

    window, done = encode(0, WINDOW), 0
    while window.stop < len(text):
        joint = window.stop - 2 * _STRETCH
        expected = window.tokens_between(joint, joint + _STRETCH)
        starts = range(joint - _STRETCH, joint - _STRETCH - _STARTS, -1) if expected else ()
        agreeing = (
            start
            for start in starts
            if encode(start, window.stop).tokens_between(joint, joint + _STRETCH) == expected
        )
        start = next(agreeing, None)
        following = None if start is None else encode(start, start + WINDOW)
        if following is None or following.tokens_between(joint, joint + _STRETCH) != expected:
            if window.stop - window.start >= MAX_WINDOW:
                raise UserError(
                    f"A record has a run of over {MAX_WINDOW:,} characters that this tokenizer "
                    f"takes only as a whole, with {text[joint : joint + 20]!r}. Divide it."
                )
            window = encode(window.start, window.stop + (window.stop - window.start))
            continue
        yield window.encoding.ids[window.token_at(done) : window.token_at(joint)]
        window, done = following, joint
    yield window.encoding.ids[window.token_at(done) :]
