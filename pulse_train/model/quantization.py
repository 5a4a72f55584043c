"""Frozen weights in 4 or 8 bits, by bitsandbytes' kernels.

A weight is quantized whole and then sliced, so its values do not depend on the layout. A layer's
codes and scales lie in one byte tensor, which ZeRO 3 divides and a cast to bf16 spares.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from types import ModuleType

import torch
from torch import Tensor

from pulse_train.errors import UserError
from pulse_train.model.placement import Part, Placement, Source, slices, whole

#: Weights that share a scale in nf4, and scales that share a second one.
BLOCK = 64
_GROUP = 256


@cache
def _kernels() -> ModuleType:
    # It warns about an optional inference kernel that we have no use for.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        import bitsandbytes.functional
    except ImportError:
        raise UserError("--quantize needs bitsandbytes: pip install bitsandbytes") from None
    return bitsandbytes.functional


@cache
def _scale_code(device: torch.device) -> Tensor:
    return _kernels().create_dynamic_map().float().to(device)


@dataclass(frozen=True)
class Quantization:
    kind: str
    double: bool = True

    def __post_init__(self) -> None:
        _kernels()

    def sizes(self, part: Part) -> list[int]:
        """The bytes of a part's scales and codes: each kind in turn, widest type first."""
        count = math.prod(map(len, part.box))
        if self.kind == "int8":
            return [4 * len(part.box[0]), count]
        blocks, all_blocks = -(-count // BLOCK), -(-math.prod(part.shape) // BLOCK)
        if not self.double:
            return [4 * blocks, -(-count // 2)]
        return [4 * (1 + -(-all_blocks // _GROUP)), blocks, -(-count // 2)]

    def check(self, part: Part) -> None:
        """Refuse a part that begins or ends within a block."""
        (rows, columns), (height, width) = part.box, part.shape
        edges = [rows.start * width, rows.stop * width * (rows.stop < height)]
        if len(columns) < width:
            edges = [width, columns.start, columns.stop]
        if self.kind == "nf4" and any(edge % BLOCK for edge in edges):
            raise UserError(
                f"--quantize nf4: this --tensor-model-parallel-size cuts {part.name} within a "
                f"block of {BLOCK} weights. Choose another size, or --quantize int8."
            )

    def pack(self, weight: Tensor, part: Part) -> Tensor:
        """The bytes of `part`, given the whole of its `weight`."""
        kernels = _kernels()
        if self.kind == "int8":
            codes, scales = kernels.int8_vectorwise_quant(weight.half())[:2]
            pieces = [scales.float()[slices(part.box)[0]], codes[slices(part.box)]]
        else:
            codes, state = kernels.quantize_4bit(weight.float(), blocksize=BLOCK, quant_type="nf4")
            pieces = [_cut(state.absmax, part, BLOCK), _cut(codes.flatten(), part, 2)]
            if self.double:
                # In fp64: an fp32 mean depends on the number of threads, and so on the layout.
                offset = state.absmax.double().mean().float()
                scales, second = kernels.quantize_blockwise(state.absmax - offset, blocksize=_GROUP)
                pieces[:1] = [offset[None], second.absmax, _cut(scales, part, BLOCK)]
        return torch.cat([piece.contiguous().view(-1).view(torch.uint8) for piece in pieces])

    def unpack(self, packed: Tensor, part: Part, dtype: torch.dtype) -> Tensor:
        """The values of `part` from its bytes."""
        head, *rest, codes = packed.split(self.sizes(part))
        # A copy, since a view as fp32 must be aligned.
        scales, shape = head.clone().view(torch.float32), tuple(map(len, part.box))
        if self.kind == "int8":
            return (codes.view(torch.int8).view(shape) * (scales[:, None] / 127)).to(dtype)
        if self.double:
            second = scales[1:].repeat_interleave(_GROUP)[: -(-math.prod(part.shape) // BLOCK)]
            scales = (
                _scale_code(packed.device)[rest[0].int()] * _cut(second, part, BLOCK) + scales[0]
            )
        # As rows of one block each: the CPU's kernel is wrong where a block spans two rows.
        if spare := len(scales) * BLOCK // 2 - len(codes):
            codes = torch.cat([codes, codes.new_zeros(spare)])
        elif codes.storage_offset() % 16 and codes.is_cuda:
            codes = codes.clone()
        state = _kernels().QuantState(
            scales, torch.Size([len(scales), BLOCK]), None, BLOCK, "nf4", dtype
        )
        values = _kernels().dequantize_4bit(codes[:, None], state)
        return values.view(-1)[: math.prod(shape)].view(shape)

    def rounded(self, weight: Tensor) -> Tensor:
        """`weight` as training sees it, in fp32."""
        part = Part("", tuple(weight.shape), whole(tuple(weight.shape)))
        return self.unpack(self.pack(weight, part), part, torch.float32)


def _cut(flat: Tensor, part: Part, each: int) -> Tensor:
    """The entries for `part`, of those that stand for `each` weights of the whole tensor."""
    (rows, columns), (height, width) = part.box, part.shape
    if len(columns) == width:
        return flat[rows.start * width // each : -(-rows.stop * width // each)]
    return flat.view(height, -1)[:, columns.start // each : columns.stop // each].flatten()


@dataclass(frozen=True)
class PackedPlacement(Placement):
    """A parameter that is its parts' bytes, one part after the other."""

    quantization: Quantization

    @cached_property
    def spans(self) -> list[slice]:
        spans = [slice(0, 0)]
        for part in self.parts:
            end = spans[-1].stop
            spans.append(slice(end, end + sum(self.quantization.sizes(part))))
        return spans[1:]

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.spans[-1].stop,)

    def views(self, flat: Tensor, start: int = 0) -> Iterator[tuple[Part, Tensor]]:
        raise TypeError("quantized weights are frozen, and so neither saved nor viewed")

    def fill(self, flat: Tensor, start: int, source: Source) -> None:
        for part, span in zip(self.parts, self.spans, strict=True):
            low, high = max(span.start, start), min(span.stop, start + len(flat))
            if low < high:
                weight = source.read(part._replace(box=whole(part.shape))).to(flat.device)
                packed = self.quantization.pack(weight, part)
                flat[low - start : high - start] = packed[low - span.start : high - span.start]

    def matrix(self, stored: Tensor, group: int, groups: int, dtype: torch.dtype) -> Tensor:
        each = len(self.parts) // groups
        pairs = list(zip(self.parts, self.spans, strict=True))[group * each : (group + 1) * each]
        values = [self.quantization.unpack(stored[span], part, dtype) for part, span in pairs]
        return values[0] if each == 1 else torch.cat(values)
