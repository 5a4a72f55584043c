"""The mesh, under the names that DeepSpeed and Megatron's scripts use for it."""

from typing import Any

from pulse_train.distributed.mesh import MODEL_AXES, Mesh


class Mpu:
    """Megatron's "model parallel unit": the getters for ranks, sizes and process groups."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh

    def get_data_parallel_group(self) -> Any:
        return self._mesh.group("data")

    def get_data_parallel_rank(self) -> int:
        return self._mesh.rank("data")

    def get_data_parallel_world_size(self) -> int:
        return self._mesh.size("data")

    def get_tensor_model_parallel_group(self) -> Any:
        return self._mesh.tp.group

    def get_tensor_model_parallel_rank(self) -> int:
        return self._mesh.tp.rank

    def get_tensor_model_parallel_world_size(self) -> int:
        return self._mesh.tp.size

    def get_tensor_model_parallel_src_rank(self) -> int:
        return self._mesh.world.rank - self._mesh.tp.rank

    def get_pipeline_model_parallel_group(self) -> Any:
        return self._mesh.group("pipeline")

    def get_pipeline_model_parallel_rank(self) -> int:
        return self._mesh.rank("pipeline")

    def get_pipeline_model_parallel_world_size(self) -> int:
        return self._mesh.size("pipeline")

    def get_model_parallel_group(self) -> Any:
        return self._mesh.group(*MODEL_AXES)

    def get_model_parallel_rank(self) -> int:
        return self._mesh.group(*MODEL_AXES).rank()

    def get_model_parallel_world_size(self) -> int:
        return self._mesh.group(*MODEL_AXES).size()

    def is_pipeline_first_stage(self, ignore_virtual: bool = False) -> bool:
        return self._mesh.rank("pipeline") == 0

    def is_pipeline_last_stage(self, ignore_virtual: bool = False) -> bool:
        return self._mesh.rank("pipeline") == self._mesh.size("pipeline") - 1
