"""The account of a corpus: records read = records accepted + records set aside."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from pulse_train.data.corpus import Corpus


def set_aside(corpus: Corpus) -> Iterator[dict[str, Any]]:
    """Each record that is not trained on, with its file, line and reason."""
    for part in corpus.parts:
        for record in sorted([*part.store.set_aside(), *part.pieces.set_aside]):
            yield {"file": part.path, **record._asdict()}


def account(corpus: Corpus) -> dict[str, Any]:
    reasons = Counter(record["reason"] for record in set_aside(corpus))
    metas = [part.store.meta for part in corpus.parts]
    return {
        "records": sum(meta["records"] for meta in metas),
        "accepted": sum(len(set(part.pieces.table["record"].tolist())) for part in corpus.parts),
        "set_aside": dict(reasons),
        "samples": len(corpus),
        "tokens": int(corpus.lengths.sum()),
        "supervised_tokens": int(corpus.labels.sum()),
        "spelt_special_tokens": sum(meta["spelt_specials"] for meta in metas),
        "overlong": dict(sum((part.pieces.counts for part in corpus.parts), Counter())),
    }


def describe(name: str, corpus: Corpus) -> list[str]:
    """The account, as lines for the log."""
    facts = account(corpus)
    lines = [
        f"{name}: {facts['records']} records read = {facts['accepted']} accepted + "
        f"{sum(facts['set_aside'].values())} set aside; {facts['samples']} samples, "
        f"{facts['tokens']} tokens, {facts['supervised_tokens']} supervised"
    ]
    first: dict[str, dict[str, Any]] = {}
    for record in set_aside(corpus):
        first.setdefault(record["reason"], record)
    for reason, record in first.items():
        place = f"{record['file']}:{record['line']}"
        lines.append(f"  set aside, {reason}: {facts['set_aside'][reason]} (first at {place})")
    if facts["overlong"]:
        counts = (f"{key.replace('_', ' ')}: {n}" for key, n in facts["overlong"].items())
        lines.append(f"  overlong records, {', '.join(counts)}")
    if facts["spelt_special_tokens"]:
        lines.append(f"  special tokens spelt out, kept as text: {facts['spelt_special_tokens']}")
    return lines
