"""BPE dropout on stored tokens: merges are undone at random, last merge first.

The tokenizers library's own dropout cannot be seeded, and needs the text again in every epoch.
Here a token falls into the two that it was merged from with probability p, and so does each of
those. The pieces spell the token's text and keep its label.
"""

import json

import numpy as np
from numpy.typing import NDArray

from pulse_train.data.store.token_store import TokenStore
from pulse_train.data.tokenization.tokenizer import Ids, Tokenizer
from pulse_train.errors import UserError

_SAMPLES_AT_ONCE = 4096


class BpeDropout:
    """Splits the tokens of a sample at random, by the merges of one BPE tokenizer."""

    def __init__(self, tokenizer: Tokenizer, probability: float) -> None:
        self.probability = probability
        description = json.loads(tokenizer.pretrained.backend_tokenizer.to_str())
        model = description["model"]
        if model["type"] != "BPE" or model.get("continuing_subword_prefix"):
            raise UserError(
                f"--bpe-dropout needs a plain BPE tokenizer, and this one is {model['type']}."
            )
        vocabulary = model["vocab"]
        added = {token["id"] for token in description["added_tokens"]}
        #: `[size, 2]`: what each token was merged from, or -1.
        self._halves = np.full((tokenizer.size, 2), -1)
        # If several merges give one token, the first of them is used.
        for left, right in reversed(model["merges"]):
            ids = vocabulary[left + right], vocabulary[left], vocabulary[right]
            if added.isdisjoint(ids):
                self._halves[ids[0]] = ids[1:]
        self._merged = self._halves[:, 0] >= 0
        #: `[size]`: how many more tokens each becomes, on average.
        self._extra = np.zeros(tokenizer.size)
        # Each round accounts for one more level of merges.
        for _ in range(64):
            self._extra = self._merged * probability * (1 + self._extra[self._halves].sum(1))

    def growth(self, store: TokenStore) -> NDArray[np.float64]:
        """For each sample of a store, estimate a high bound on the factor by which it grows."""
        extra = np.zeros(len(store.index))
        for first in range(0, len(extra), _SAMPLES_AT_ONCE):
            entries = store.index[first : first + _SAMPLES_AT_ONCE]
            start, stop = entries["start"][0], entries["start"][-1] + entries["length"][-1]
            each = self._extra.take(store.tokens[start:stop])
            extra[first : first + len(entries)] = np.add.reduceat(each, entries["start"] - start)
        # The mean and about two standard deviations.
        return 1 + (extra + 2 * np.sqrt(extra)) / store.index["length"]

    def apply(
        self, ids: Ids, trained: NDArray[np.bool_], room: int, seed: list[int]
    ) -> tuple[Ids, NDArray[np.bool_]]:
        """Split a sample's `n` tokens into `m` smaller ones, with `n <= m <= room`."""
        random = np.random.RandomState(np.random.PCG64(seed))
        undecided = np.ones(len(ids), bool)
        while len(ids) < room:
            candidates = np.flatnonzero(undecided & self._merged[ids])
            chosen = candidates[random.random_sample(len(candidates)) < self.probability]
            if len(chosen) > room - len(ids):
                chosen = np.sort(random.permutation(chosen)[: room - len(ids)])
            if not len(chosen):
                break
            counts = np.ones(len(ids), np.int64)
            counts[chosen] = 2
            halves = self._halves[ids[chosen]].ravel()
            ids, trained = ids.repeat(counts), trained.repeat(counts)
            undecided = (counts == 2).repeat(counts)
            ids[undecided] = halves
        return ids, trained
