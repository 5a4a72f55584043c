"""Finds the option that a misspelt name stands for. It never guesses at a meaning."""

from collections.abc import Iterable


def intended(name: str, known: Iterable[str]) -> str | None:
    """The one known name that `name` is a slip of, if there is just one.

    Similarity alone is not enough: `max_lr` is nearer to `min_lr` than to `lr`.
    """
    matches = {each for each in known if _is_slip(name.lower(), each)}
    return matches.pop() if len(matches) == 1 else None


def _is_slip(typed: str, known: str) -> bool:
    if typed.replace("_", "") == known.replace("_", ""):
        return True
    words, known_words = typed.split("_"), known.split("_")
    if len(words) != len(known_words):
        return False
    differing = [(a, b) for a, b in zip(words, known_words, strict=True) if a != b]
    if len(differing) != 1:
        return False
    word, right = differing[0]
    # In a short word or a number, another character is another meaning: top_k, fp8, adam_beta3.
    if min(len(word), len(right)) < 3 or not (word + right).isalpha():
        return False
    is_shortened = len(words) > 1 and right.startswith(word)
    return is_shortened or (len(right) > 3 and _one_edit_apart(word, right))


def _one_edit_apart(a: str, b: str) -> bool:
    """A letter is missing, added or wrong, or two neighbours have changed places."""
    while a and a[:1] == b[:1]:
        a, b = a[1:], b[1:]
    return a[1:] in (b, b[1:]) or a == b[1:] or (a[:2] == b[1::-1] and a[2:] == b[2:])
