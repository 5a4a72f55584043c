"""The other names under which transformers and PEFT save the tensors of a language model."""

from collections.abc import Iterable

from pulse_train.model.spec import ModelSpec

#: Where the blocks are depends on the class that saved them: with towers or without, with its head
#: or without, and on the version of transformers.
_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.", "")
_HEADS = ("language_model.lm_head.", "lm_head.")


def published_names(keys: Iterable[str], spec: ModelSpec, own: Iterable[str]) -> dict[str, str]:
    """For those `keys` that belong to the language model, the key as the published files begin it.

    `own` are the published names of that model's tensors.
    """
    inner = (name.removeprefix(spec.prefix) for name in own if name.startswith(spec.prefix))
    modules = tuple({f"{name.partition('.')[0]}." for name in inner})
    names = {}
    for key in keys:
        for prefix in (spec.prefix, *_PREFIXES):
            if key.startswith(prefix) and key.removeprefix(prefix).startswith(modules):
                names[key] = spec.prefix + key.removeprefix(prefix)
                break
        for head in filter(key.startswith, _HEADS):
            names[key] = spec.head_weight.removesuffix("weight") + key.removeprefix(head)
    return names
