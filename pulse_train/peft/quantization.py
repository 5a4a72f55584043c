"""Frozen weights in 4 or 8 bits, as bitsandbytes quantizes them.

A weight is quantized whole and then sliced, so its values do not depend on the layout. A layer's
codes and scales lie in one byte tensor. ZeRO 3 can divide it, and a cast to bf16 leaves it alone.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from pulse_train.errors import UserError
from pulse_train.kernels.quantized import ALIGNMENT, BLOCK, GROUP, QuantizedLayout, QuantizedRows
from pulse_train.kernels.reference import dequantize
from pulse_train.model.placement import Placement, TensorSlice, WeightSource, slices, whole


@cache
def _bitsandbytes() -> ModuleType:
    # It warns about an optional inference kernel that we have no use for.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        import bitsandbytes.functional
    except ImportError:
        raise UserError("--quantize needs bitsandbytes: pip install bitsandbytes") from None
    return bitsandbytes.functional


@cache
def _levels() -> tuple[Tensor, Tensor]:
    """The values of nf4's codes, and of its scales' codes."""
    return _bitsandbytes().get_4bit_type("nf4", device="cpu"), _bitsandbytes().create_dynamic_map()


@dataclass(frozen=True)
class Quantization:
    """A way to store frozen weights: `nf4` or `int8`. With `double`, nf4's scales are 8-bit too."""

    kind: str
    double: bool = True

    def __post_init__(self) -> None:
        _bitsandbytes()

    def sizes(self, part: TensorSlice) -> list[int]:
        """The bytes of the three sections that a `QuantizedRows` describes."""
        count = math.prod(map(len, part.box))
        blocks = math.ceil(count / BLOCK)
        all_blocks = math.ceil(math.prod(part.shape) / BLOCK)
        if self.kind == "int8":
            sizes = [4 * len(part.box[0]), 0, count]
        elif self.double:
            sizes = [4 * (1 + math.ceil(all_blocks / GROUP)), blocks, blocks * BLOCK // 2]
        else:
            sizes = [4 * blocks, 0, blocks * BLOCK // 2]
        return [math.ceil(size / ALIGNMENT) * ALIGNMENT for size in sizes]

    def layout(self, parts: Sequence[TensorSlice]) -> QuantizedLayout:
        """Say where the codes and scales of `parts` lie, when their bytes follow each other."""
        pieces = []
        row = byte = 0
        for part in parts:
            rows, columns = part.box
            width = part.shape[1]
            # The byte at which each of the three sections starts, and that after the last.
            *sections, byte = accumulate(self.sizes(part), initial=byte)
            blocks = [(rows.start * width + columns.start) // BLOCK]
            if len(columns) < width:
                blocks += [len(columns) // BLOCK, width // BLOCK]
            pieces.append(QuantizedRows(row, len(rows), *sections, *blocks))
            row += len(rows)
        if self.kind == "int8":
            return QuantizedLayout(tuple(pieces), len(columns))
        levels, scale_levels = _levels()
        return QuantizedLayout(
            tuple(pieces), len(columns), levels, scale_levels if self.double else None
        )

    @property
    def bits(self) -> int:
        return 4 if self.kind == "nf4" else 8

    @property
    def block_size(self) -> int:
        return BLOCK if self.kind == "nf4" else 1

    def quantize(self, placement: Placement) -> Placement:
        for part in placement.parts:
            self._check(part)
        return QuantizedPlacement(**vars(placement), quantization=self)

    def _check(self, part: TensorSlice) -> None:
        """Refuse a part that begins or ends within a block."""
        rows, columns = part.box
        height, width = part.shape
        if len(columns) < width:
            edges = [width, columns.start, columns.stop]
        elif rows.stop < height:
            edges = [rows.start * width, rows.stop * width]
        else:
            edges = [rows.start * width]  # The weight's last block may be short.
        if self.kind == "nf4" and any(edge % BLOCK for edge in edges):
            raise UserError(
                f"--quantize nf4: this --tensor-model-parallel-size cuts {part.name} within a "
                f"block of {BLOCK} weights. Choose another size, or --quantize int8."
            )

    def pack(self, weight: Tensor, part: TensorSlice) -> Tensor:
        """Quantize the whole `weight`, and return the bytes of `part`."""
        bnb = _bitsandbytes()
        # The sections are the fp32 scales, the 8-bit scales (empty unless `double`), and the codes.
        if self.kind == "int8":
            codes, scales = bnb.int8_vectorwise_quant(weight.half())[:2]
            sections = [scales.float()[slices(part.box)[0]], codes[:0], codes[slices(part.box)]]
        else:
            codes, state = bnb.quantize_4bit(weight.float(), blocksize=BLOCK, quant_type="nf4")
            sections = [_cut(state.absmax, part, BLOCK), codes[:0], _cut(codes.flatten(), part, 2)]
            if self.double:
                # In fp64: an fp32 mean depends on the number of threads, and so on the layout.
                offset = state.absmax.double().mean().float()
                scales, second = bnb.quantize_blockwise(state.absmax - offset, blocksize=GROUP)
                sections[:2] = [torch.cat([offset[None], second.absmax]), _cut(scales, part, BLOCK)]
        flat = (section.contiguous().view(-1).view(torch.uint8) for section in sections)
        pairs = zip(flat, self.sizes(part), strict=True)
        return torch.cat([F.pad(section, (0, size - len(section))) for section, size in pairs])

    def unpack(self, packed: Tensor, part: TensorSlice, dtype: torch.dtype) -> Tensor:
        """Dequantize the bytes of `part`."""
        return dequantize(packed, self.layout([part]), dtype)

    def rounded(self, weight: Tensor) -> Tensor:
        """Quantize and dequantize `weight`. The fp32 result is what training sees."""
        part = TensorSlice("", tuple(weight.shape), whole(tuple(weight.shape)))
        return self.unpack(self.pack(weight, part), part, torch.float32)


def _cut(flat: Tensor, part: TensorSlice, each: int) -> Tensor:
    """Take the entries for `part` from `flat`, which has one entry for every `each` weights."""
    rows, columns = part.box
    height, width = part.shape
    if len(columns) == width:
        return flat[rows.start * width // each : math.ceil(rows.stop * width / each)]
    return flat.view(height, -1)[:, columns.start // each : columns.stop // each].flatten()


@dataclass(frozen=True)
class QuantizedPlacement(Placement):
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

    def views(self, flat: Tensor, start: int = 0) -> Iterator[tuple[TensorSlice, Tensor]]:
        raise TypeError("quantized weights are frozen, and so neither saved nor viewed")

    def fill(self, flat: Tensor, start: int, source: WeightSource) -> None:
        for part, span in zip(self.parts, self.spans, strict=True):
            low, high = max(span.start, start), min(span.stop, start + len(flat))
            if low < high:
                weight = source.read(part._replace(box=whole(part.shape))).to(flat.device)
                packed = self.quantization.pack(weight, part)
                flat[low - start : high - start] = packed[low - span.start : high - span.start]

    @cached_property
    def quantized(self) -> QuantizedLayout:
        return self.quantization.layout(self.parts)
