"""A Megatron-DeepSpeed training script for speaker-tagged dialogues.

    python -m megatron_patches examples/finetune_dialogues.py \\
        --model HuggingFaceTB/SmolLM2-135M --data-path data/sample --save runs/script \\
        --seq-length 512 --global-batch-size 2 --train-iters 4 --eval-iters 1 --deepspeed

`--data-path` is a prefix: the script reads PREFIX-train.jsonl* and PREFIX-validation.jsonl*.
"""

from collections.abc import Iterator
from functools import partial
from glob import escape, glob
from itertools import count, islice
from typing import Any

import deepspeed
import torch
from megatron import get_args, get_tokenizer, mpu
from megatron.data.hfdatasets_helper import mkdir_json_dataset
from megatron.model import LlamaModel, LlamaModelPipe
from megatron.training import pretrain_with_dataloader
from megatron.utils import average_losses_across_data_parallel_group
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pulse_train import UserError, packing_map

IGNORED = -100
PADDING = {"input_ids": 0, "labels": IGNORED, "position_ids": 0}


def model_provider(pre_process: bool = True, post_process: bool = True) -> torch.nn.Module:
    args = get_args()
    with deepspeed.zero.Init(
        data_parallel_group=mpu.get_data_parallel_group(),
        remote_device=None if args.remote_device == "none" else args.remote_device,
        config_dict_or_path=args.deepspeed_config,
        enabled=args.zero_stage == 3,
        mpu=mpu,
    ):
        if args.deepspeed and not args.no_pipeline_parallel:
            model = LlamaModelPipe(parallel_output=True)
            model._megatron_batch_fn = get_batch
            return model
        return LlamaModel(True, False, pre_process, post_process)


def get_batch(
    data: dict[str, Tensor] | None,
) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    data = mpu.broadcast_data(list(PADDING), data, torch.int64)
    tokens, positions = data["input_ids"][:, :-1], data["position_ids"][:, :-1]
    labels = data["labels"][:, 1:]
    # A token sees as far back as its position says, so packed samples stay apart.
    places = torch.arange(tokens.shape[1], device=tokens.device)
    behind = places[:, None] - places
    hidden = (behind < 0) | (behind > positions[:, :, None])
    return (tokens, hidden[:, None]), (labels, (labels != IGNORED).float())


def loss_func(loss_mask: Tensor, losses: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    loss = (losses * loss_mask).sum() / loss_mask.sum().clamp(min=1)
    return loss, {"lm loss": average_losses_across_data_parallel_group([loss])[0]}


def forward_step(iterator: Iterator[Any] | None, model: torch.nn.Module) -> tuple[Tensor, Any]:
    (tokens, mask), (labels, loss_mask) = get_batch(None if iterator is None else next(iterator))
    return model(tokens, mask, labels=labels), partial(loss_func, loss_mask)


def rows_of(groups: list[list[str]], shuffle: bool) -> Iterator[dict[str, list[int]]]:
    """Packed rows, epoch after epoch, the same on every rank."""
    args, tokenizer = get_args(), get_tokenizer().tokenizer
    pack = packing_map(tokenizer, args.seq_length)
    for epoch in count():
        records = mkdir_json_dataset(groups, None, args.seed + epoch, None)
        if shuffle:
            records = records.shuffle(seed=args.seed + epoch, buffer_size=10_000)
        rows = iter(records.map(pack, batched=True, remove_columns=list(next(iter(records)))))
        first = next(rows, None)
        if first is None:
            raise UserError(f"{groups} holds nothing to train on.")
        yield first
        yield from rows


def batches_of(split: str, consumed: int) -> Iterator[dict[str, Tensor]] | None:
    args, size = get_args(), get_args().micro_batch_size
    groups = [sorted(glob(f"{escape(prefix)}-{split}.jsonl*")) for prefix in args.data_path]
    if mpu.get_tensor_model_parallel_rank() or not any(groups):
        return None
    # `consumed` counts rows over all ranks, so skip rows, before they are dealt out.
    rows = islice(rows_of(list(filter(None, groups)), split == "train"), consumed, None)
    first, ranks = size * mpu.get_data_parallel_rank(), mpu.get_data_parallel_world_size()

    def batch() -> dict[str, Tensor]:
        mine = list(islice(rows, size * ranks))[first : first + size]
        return {
            key: pad_sequence([torch.tensor(row[key]) for row in mine], True, padding)
            for key, padding in PADDING.items()
        }

    return (batch() for _ in count())


def dataloader_provider() -> tuple[Any, Any, None]:
    args, tokenizer = get_args(), get_tokenizer().tokenizer
    # The exported tokenizer then renders dialogues as they were trained.
    tokenizer.chat_template = packing_map(tokenizer, args.seq_length).chat_template
    train = batches_of("train", args.consumed_train_samples)
    valid = batches_of("validation", args.consumed_valid_samples)
    args.do_train, args.do_valid, args.do_test = True, valid is not None, False
    return train, valid, None


if __name__ == "__main__":
    pretrain_with_dataloader(dataloader_provider, model_provider, forward_step)
