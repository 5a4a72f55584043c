"""What the GPU benchmark trains: the models' shapes, the samples of a step, and the targets."""

import gzip
import json
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

#: Filled by gather.py.
OFFLINE = Path(__file__).resolve().parents[1] / ".offline"
SEQ_LENGTH = 2048
#: A workload's step holds this many times the tokens that it has on a CPU.
STEP_SCALE = 8
MFU_TARGET, LORA_TARGET = 0.5, 15_000
#: Ratios to TRL with Liger.
PEER_TARGETS = {"short": 1.3, "agent": 8.0}
#: The share of the speed that the memory's bandwidth allows.
SAMPLING_TARGET = 0.6

_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "tie_word_embeddings"),
)
SHAPES = {
    "Llama 3 8B": (128256, 4096, 14336, 32, 32, 8, False),
    "Llama 3.2 3B": (128256, 3072, 8192, 28, 24, 8, True),
    "Llama 3.2 1B": (128256, 2048, 8192, 16, 32, 8, True),
    "SmolLM2-135M": (49152, 576, 1536, 30, 9, 3, True),
    "tiny": (512, 64, 128, 2, 4, 2, True),
}
#: Full tuning holds 18 bytes for each parameter. Two more leave room for the activations.
_BYTES_FOR_FULL_TUNING = {"Llama 3 8B": 20 * 8.03e9, "Llama 3.2 3B": 20 * 3.21e9}
#: Of the real steps: samples, and the mean tokens of the shared prefix, the prompt and the reply.
_STATISTICS = {"short": (178, 9, 21, 146), "agent": (76, 1064, 69, 99)}

Record = dict[str, list[int]]


@dataclass
class Case:
    name: str
    shape: str
    #: The samples of the step that is taken again and again, and where they come from.
    records: list[Record]
    origin: str
    #: Flags of `pulse-train train`. Those of the layout are left to the run.
    flags: dict[str, Any] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return sum(len(record["input_ids"]) for record in self.records)

    @property
    def config(self) -> dict[str, Any]:
        return config_of(self.shape)


def config_of(shape: str) -> dict[str, Any]:
    """The model's config.json."""
    fixed = {"model_type": "llama", "max_position_embeddings": 8192, "rope_theta": 500000.0}
    return dict(zip(_KEYS, SHAPES[shape], strict=True)) | fixed


def cases(gpu_bytes: int | None) -> list[Case]:
    """The cases for a GPU of that size, or with `None` their miniatures for a dry run."""
    fitting = (name for name, need in _BYTES_FOR_FULL_TUNING.items() if need <= (gpu_bytes or 0))
    found = [
        Case("full", next(fitting, "Llama 3.2 1B"), *_full_length(32)),
        Case("lora", "Llama 3 8B", *_full_length(16), {"lora_rank": 16}),
        *(Case(name, "SmolLM2-135M", *_workload(name)) for name in PEER_TARGETS),
    ]
    return found if gpu_bytes else [_miniature(case) for case in found]


def _full_length(count: int) -> tuple[list[Record], str]:
    draw = random.Random(0)
    rows = [draw.choices(range(128000), k=SEQ_LENGTH) for _ in range(count)]
    return [{"input_ids": ids, "labels": ids} for ids in rows], "random tokens, all supervised"


def _workload(name: str) -> tuple[list[Record], str]:
    if (file := OFFLINE / f"{name}.json.gz").exists():
        return json.loads(gzip.decompress(file.read_bytes())), "real samples"
    count, shared, *means = _STATISTICS[name]
    draw, vocabulary = random.Random(0), range(SHAPES["SmolLM2-135M"][0])
    prefix, records = draw.choices(vocabulary, k=shared), []
    for _ in range(count):
        prompt, reply = (draw.choices(vocabulary, k=draw.randint(1, 2 * n - 1)) for n in means)
        labels = [-100] * (shared + len(prompt)) + reply
        records.append({"input_ids": prefix + prompt + reply, "labels": labels})
    return records, "SYNTHETIC samples with the real ones' mean lengths"


def _miniature(case: Case) -> Case:
    """Four samples, thinned out evenly, which keeps a shared prefix shared."""
    stride, vocabulary = max(case.tokens // len(case.records) // 32, 1), SHAPES["tiny"][0]
    thinned = [
        {key: [n % vocabulary if n >= 0 else n for n in row[::stride]] for key, row in each.items()}
        for each in case.records
    ]
    records = [record for record in thinned if max(record["labels"][1:], default=-1) >= 0]
    return Case(case.name, "tiny", records[:4], f"a miniature of {case.origin}", case.flags)
