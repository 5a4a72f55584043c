"""The rows of a vocabulary. A term says what one setting of another tool means here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from pulse_train.interop.vocabulary.settings import Settings


class Verdict(Enum):
    """How well a setting of another tool carries over."""

    #: Our options say the same.
    SAME = auto()
    #: It cannot change the result here.
    IDLE = auto()
    #: It is accepted, and the remark says what will be otherwise.
    DIFFERS = auto()
    #: `train` refuses it. The values, if there are any, are the nearest that we have.
    REFUSED = auto()
    #: It asks for a kind of run that we do not have, so no config can stand for it.
    IMPOSSIBLE = auto()
    #: Its value is a mistake, which the remark names.
    FAULTY = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Meaning:
    """The translation of one setting: our options for it, and what to tell the user."""

    verdict: Verdict = Verdict.SAME
    #: By the names of our options.
    values: Mapping[str, Any] = field(default_factory=dict)
    remark: str = ""
    #: Options that the setting brings along, unless the user has set them.
    defaults: Mapping[str, Any] = field(default_factory=dict)


#: It gets all settings, and the name of the one to translate.
Term = Callable[[Settings, str], Meaning]
NO_EFFECT = Meaning(Verdict.IDLE)


def means(**values: Any) -> Meaning:
    return Meaning(values=values)


def differs(remark: str, **values: Any) -> Meaning:
    return Meaning(Verdict.DIFFERS, values, remark)


def refused(remark: str, **nearest: Any) -> Meaning:
    return Meaning(Verdict.REFUSED, nearest, remark)


def impossible(remark: str) -> Meaning:
    return Meaning(Verdict.IMPOSSIBLE, remark=remark)


def always(meaning: Meaning) -> Term:
    return lambda settings, name: meaning


IDLE = always(NO_EFFECT)
#: For a setting that the term of another one reads.
READ_ELSEWHERE = always(Meaning())


def each(names: str, term: Term) -> dict[str, Term]:
    """Rows with one term. A name that ends in `*` stands for all that begin so."""
    return dict.fromkeys(names.split(), term)


def same(ours: str) -> Term:
    return lambda settings, name: means(**{ours: settings.get(name)})


def if_on(meaning: Meaning) -> Term:
    """For a setting that says nothing while it is false, 0 or empty."""
    return lambda settings, name: meaning if settings.word(name) else Meaning()


def only(*usual: Any, otherwise: Meaning) -> Term:
    """For a setting of which we have the `usual` values and no other."""
    return lambda settings, name: Meaning() if settings.word(name) in usual else otherwise


def lacks(feature: str) -> Term:
    return if_on(refused(f"pulse-train has no {feature}."))


def choice(meanings: Mapping[Any, Meaning], otherwise: Meaning) -> Term:
    def term(settings: Settings, name: str) -> Meaning:
        word = settings.word(name)
        return otherwise if isinstance(word, list | dict) else meanings.get(word, otherwise)

    return term


def when(applies: Callable[[Settings], Any], term: Term) -> Term:
    """For a setting that its own tool ignores unless another one is given."""
    return lambda settings, name: term(settings, name) if applies(settings) else NO_EFFECT
