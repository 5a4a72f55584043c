"""Windows over the shuffled documents of `.bin` and `.idx` files, as Megatron's GPT data set."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from pulse_train.config.data import split_shares
from pulse_train.data.readers.megatron_index import MegatronIndex
from pulse_train.errors import UserError

Prefixes = Sequence[str] | None


class GPTDataset:
    """`count` windows of `seq_length + 1` tokens, which overlap by one. Epochs follow on."""

    def __init__(
        self, index: MegatronIndex, documents: range, count: int, seq_length: int, seed: int
    ) -> None:
        edges = index.starts[index.boundaries[documents.start : documents.stop + 1]]
        self._tokens, self._ends, self._lengths = index.tokens, edges[1:], np.diff(edges)
        self._total, self._length, self._seed = int(self._lengths.sum()), seq_length, seed
        self._count, self._per_epoch = count, max((self._total - 1) // seq_length, 1)
        self._order = lru_cache(4)(self._shuffle)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> dict[str, np.ndarray]:
        # The range refuses a number that is too large, and counts a negative one from the end.
        window_epoch, place = divmod(range(self._count)[number], self._per_epoch)
        _, _, window_order = self._order(window_epoch)
        # Positions count the tokens of the shuffled documents, epoch after epoch.
        position = (window_epoch * self._per_epoch + int(window_order[place])) * self._length
        pieces, stop = [], position + self._length + 1
        while position < stop:
            epoch, offset = divmod(position, self._total)
            documents, ends, _ = self._order(epoch)
            nth = int(np.searchsorted(ends, offset, side="right"))
            left_in_document, end = int(ends[nth]) - offset, self._ends[documents[nth]]
            pieces.append(self._tokens[end - left_in_document : end][: stop - position])
            position += len(pieces[-1])
        return {"text": np.concatenate(pieces, dtype=np.int64)}

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The order of the documents, where each then ends, and the order of the windows."""
        random = np.random.RandomState(np.random.PCG64([self._seed, epoch]))
        documents = random.permutation(len(self._lengths))
        return documents, self._lengths[documents].cumsum(), random.permutation(self._per_epoch)


class Blend:
    """Takes from its data sets in turn, so that every part of the order keeps the weights."""

    def __init__(self, datasets: list[GPTDataset], weights: list[float], count: int) -> None:
        times = [(np.arange(len(d)) + 0.5) / w for d, w in zip(datasets, weights, strict=True)]
        self._order = np.argsort(np.concatenate(times), kind="stable")[:count]
        self._datasets, self._firsts = datasets, np.cumsum([0, *map(len, datasets)])

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, number: int) -> dict[str, np.ndarray]:
        which = int(np.searchsorted(self._firsts, self._order[number], side="right")) - 1
        return self._datasets[which][int(self._order[number] - self._firsts[which])]


def build_train_valid_test_datasets(
    data_prefix: Prefixes,
    data_impl: str | None,
    splits_string: str,
    train_valid_test_num_samples: Sequence[int],
    seq_length: int,
    seed: int,
    skip_warmup: bool = True,
    train_data_prefix: Prefixes = None,
    valid_data_prefix: Prefixes = None,
    test_data_prefix: Prefixes = None,
    return_doc_ids: bool = False,
    *,
    data_cache_path: str | None = None,
) -> tuple[Any, Any, Any]:
    """Prefixes are `[PREFIX]` or `[WEIGHT, PREFIX, ...]`. A set without documents is `None`."""
    if return_doc_ids:
        raise UserError("build_train_valid_test_datasets does not offer return_doc_ids.")
    edges = [0.0, *map(float, accumulate(split_shares(splits_string)))] if data_prefix else []
    own = [train_data_prefix, valid_data_prefix, test_data_prefix]

    def build(split: int) -> Any:
        count, datasets, weights = train_valid_test_num_samples[split], [], []
        low, high = edges[split : split + 2] or (0, 1)
        for weight, prefix in _weighted(data_prefix or own[split] or []):
            index = MegatronIndex(prefix)
            documents = range(round(low * index.documents), round(high * index.documents))
            first_token, end = index.starts[index.boundaries[[documents.start, documents.stop]]]
            if end > first_token:
                datasets.append((index, documents))
                weights.append(weight)
        shares = [weight / sum(weights) for weight in weights]
        # Rounding must not leave a blend short of `count`.
        spare = len(shares) - 1
        sets = [
            GPTDataset(index, documents, round(count * share) + spare, seq_length, seed)
            for (index, documents), share in zip(datasets, shares, strict=True)
        ]
        if len(sets) > 1:
            return Blend(sets, shares, count)
        return sets[0] if sets else None

    return build(0), build(1), build(2)


def _weighted(words: Sequence[str]) -> list[tuple[float, str]]:
    words = [words] if isinstance(words, str) else words
    if len(words) < 2:
        return [(1.0, word) for word in words]
    try:
        pairs = list(zip(map(float, words[::2]), words[1::2], strict=True))
    except ValueError:
        raise UserError("Give one data prefix, or a weight before each: 0.7 a 0.3 b.") from None
    return [(weight, prefix) for weight, prefix in pairs if weight > 0]
