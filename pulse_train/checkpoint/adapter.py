"""What a LoRA run's export has beside its weights, and merging it into its base."""

from pathlib import Path

from pulse_train.checkpoint.companions import companion_files
from pulse_train.checkpoint.export import as_json, entries_of, model_files, write_folder
from pulse_train.model import peft_folder
from pulse_train.model.blueprint import Blueprint
from pulse_train.model.ends import EMBEDDING, HEAD
from pulse_train.model.llama import tensors_of
from pulse_train.model.origin import Origin
from pulse_train.model.weights import DTYPES


def adapter_companions(origin: Origin) -> dict[str, bytes]:
    """The files that make a folder an adapter."""
    lora, name, quantization = origin.lora, origin.base_name, origin.quantization
    assert lora is not None and name is not None
    path = Path(name).expanduser()
    config = lora.config | {
        "base_model_name_or_path": str(path.absolute()) if path.is_dir() else name,
        # PEFT refuses to load dropout for adapters on experts and routers.
        "lora_dropout": 0.0 if lora.config.get("target_parameters") else lora.dropout,
        "inference_mode": True,
    }
    note = {
        "version": 1,
        "quantize": quantization.kind if quantization else None,
        "double_quant": quantization.double if quantization else True,
        "base_fingerprint": origin.fingerprint(),
    }
    return {peft_folder.CONFIG: as_json(config), peft_folder.NOTE: as_json(note)}


def brought_tables(origin: Origin) -> list[str]:
    """The frozen embedding and head, where they are not the base's and so go with the adapter."""
    if origin.lora is None:
        return []
    held = origin.adapter.weights.tensors if origin.adapter else {}
    names = [EMBEDDING] if origin.architecture.tied else [EMBEDDING, HEAD]
    return [n for n in names if (origin.change or n in held) and not origin.lora.trains(n)]


def export_merged(origin: Origin, output: Path, dtype: str | None) -> None:
    """In fp32 unless told otherwise: bf16 would round away much of a small adapter."""
    shapes = {part.name: part.shape for part, _ in tensors_of(Blueprint(origin.architecture))}
    entries = entries_of(origin.merged, shapes, dict.fromkeys(shapes, DTYPES[dtype or "fp32"]))
    companions = companion_files(origin.architecture, origin.generation, origin.tokenizer, None)
    write_folder(output, model_files(entries, companions))
