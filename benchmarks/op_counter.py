"""Counting what a GPU would do, from the ops that run on tensors without values."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "_product", "_weight_gradient"}
_ALLOCATIONS = {"empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided"}
#: These write a tensor without reading it, or read only its shape.
_FILLS = {"copy_", "zero_", "fill_", "zeros_like", "ones_like", "new_zeros", "new_full", "new_ones"}
#: These touch only as much of their first argument as they take from it or give to it.
_GATHERS, _SCATTERS = (
    {"index", "index_select", "gather", "embedding"},
    {"index_add_", "scatter_add_"},
)
#: How often a rank sends a collective's whole tensor around a ring, and which argument that is.
_COLLECTIVES = {
    "allreduce_": (2, 0),
    "broadcast_": (1, 0),
    "barrier": (0, 0),
    "reduce_": (1, 0),
    "_reduce_scatter_base_": (1, 1),
    "_allgather_base_": (1, 0),
    "allgather_into_tensor_coalesced_": (1, 0),
}


def size_of(values: Any) -> int:
    """The bytes of the device's tensors among `values`. A broadcast dimension counts once."""
    total = 0
    for tensor in tree_leaves(values):
        if isinstance(tensor, Tensor) and tensor.is_meta:
            spread = zip(tensor.shape, tensor.stride(), strict=True)
            total += torch.Size(size for size, stride in spread if stride).numel() * tensor.itemsize
    return total


def _same_memory(one: Tensor, other: Tensor) -> bool:
    same_storage = one.untyped_storage() is other.untyped_storage()
    return same_storage and one.storage_offset() == other.storage_offset()


class OpCounter(TorchDispatchMode):
    """Takes each op for one launch, which reads its inputs once and writes its outputs once."""

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self.totals, self.bytes_by_op = Counter[str](), Counter[str]()
        self.updated = False

    def launch(self, name: str, size: int) -> None:
        self.totals["launches"] += 1
        if name in _PRODUCTS or "flash" in name or "varlen" in name:
            self.totals["bytes in products"] += size
        else:
            self.totals["bytes"] += size
            self.bytes_by_op[name] += size

    def wait(self) -> None:
        self.totals["waits after" if self.updated else "waits"] += 1

    def __torch_dispatch__(self, op: Any, types: Any, given: Any = (), named: Any = None) -> Any:
        name, named = op.overloadpacket.__name__, named or {}
        if op.namespace == "c10d":
            return self._collective(op, name, given, named)
        if (answer := self._waiting(name, given, named)) is not None:
            self.wait()
            return answer
        result = named["out"] if op._overloadname == "dtype_out" else op(*given, **named)
        self.updated |= name == "_fused_adamw_"
        if not (op.is_view or name in _ALLOCATIONS or name == "_unsafe_view"):
            inputs = [given, {key: value for key, value in named.items() if key != "out"}]
            if size := self._moved(name, given, inputs, result):
                self.launch(name, size)
        return result

    def _moved(self, name: str, given: Any, inputs: Any, result: Any) -> int:
        if name == "_fused_adamw_":
            weights, gradients, *moments = given[:4]
            return 2 * size_of([weights, moments]) + size_of(gradients)
        if name == "copy_" and _same_memory(*given[:2]):
            return 0
        if name == "_foreach_zero_":
            return size_of(given[0])
        if name in _FILLS:
            return size_of([given[1:], result])
        if name in _GATHERS:
            return size_of(given[1:]) + 2 * size_of(result)
        if name in _SCATTERS:
            return size_of(given[1:]) + 2 * size_of(given[3])
        return size_of([inputs, given[0] if result is None and given else result])

    def _waiting(self, name: str, given: Any, named: Any) -> Any:
        """A stand-in for the result of an op that hands values to the host."""
        if not (given and isinstance(given[0], Tensor) and given[0].is_meta):
            return None
        tensor = given[0]
        if name == "_local_scalar_dense":
            return 1.0 if tensor.is_floating_point() else False
        if name == "_to_copy" and named.get("device") == torch.device("cpu"):
            return torch.ones(tensor.shape, dtype=tensor.dtype)
        if name == "bincount":
            shares = torch.arange(len(tensor)).tensor_split(given[2])
            return torch.tensor(list(map(len, shares)))
        return None

    def _collective(self, op: Any, name: str, given: Any, named: Any) -> Any:
        group = next(each for each in given if isinstance(each, torch.ScriptObject))
        ranks, (times, whole) = (
            torch.distributed.ProcessGroup.unbox(group).size(),
            _COLLECTIVES[name],
        )
        self.totals["network"] += times * size_of(given[whole]) * (ranks - 1) // ranks
        return op(*given, **named)
