"""Small tokenizers of the two kinds that Llama-family models use."""

import json
import random

from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import PreTrainedTokenizerFast

WORDS = (  # noqa: SIM905
    "the a of to and in is it you that was for on are with they be at one have this from by hot "
    "word but what some we can out other were all there when up use your how said an each time"
).split()
TAGS = "Instructions: User: Helper: Record: Command: Terminal:"
KINDS = ("byte-level", "sentencepiece", "sentencepiece-legacy")


def _corpus():
    chance = random.Random(0)
    return [TAGS] * 20 + [" ".join(chance.choices(WORDS, k=12)) + "." for _ in range(200)]


def make_tokenizer(kind="byte-level"):
    """A transformers tokenizer with `<s>` and `</s>`.

    The SentencePiece kinds add BOS, and a space before the first word: of the input, or in the
    legacy kind of each stretch between special tokens.
    """
    specials = ["<unk>", "<s>", "</s>"]
    backend = Tokenizer(models.BPE())
    if kind == "byte-level":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=371, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
        )
        backend.train_from_iterator(_corpus(), trainer)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.BpeTrainer(vocab_size=112, show_progress=False)
        backend.train_from_iterator(_corpus(), trainer)
        learnt = json.loads(backend.to_str())["model"]
        pieces = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
        vocabulary = {piece: id for id, piece in enumerate(pieces)}
        merges = [tuple(merge) for merge in learnt["merges"]]
        backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
        backend.add_special_tokens(specials)
        if kind == "sentencepiece":
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            backend.normalizer = normalizers.Sequence(steps)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
        backend.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 1)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )
