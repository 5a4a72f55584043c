"""What preference data adds to samples and examples.

A pair is one `Example` with the samples of the chosen reply, and then those of the rejected one. A
reply of several turns has several samples if the template rewrites earlier turns. The example's
`key` is a digest of its tokens, labels and sides.
"""

from dataclasses import dataclass, field

from pulse_train.data.dataset.example import Example, Sample

#: The name, in `Sample.values`, of the mark on a pair's rejected reply or one labelled as bad.
REJECTED = "rejected"


def is_rejected(sample: Sample) -> bool:
    """A sample is rejected as a whole, so its first token tells."""
    return REJECTED in sample.values and bool(sample.values[REJECTED][0])


@dataclass(frozen=True, slots=True)
class KtoExample(Example):
    """A single reply that is labelled as good or bad."""

    #: The same prompt with the reply of another example, on which KTO estimates the KL divergence.
    mismatched: Example = field(kw_only=True)
