"""The grid, under the names by which DeepSpeed and Megatron's scripts ask for it."""

from typing import Any

from pulse_train.parallel.grid import Grid


class Mpu:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def get_data_parallel_group(self) -> Any:
        return self._grid.data_group

    def get_data_parallel_rank(self) -> int:
        return self._grid.data_rank

    def get_data_parallel_world_size(self) -> int:
        return self._grid.layout.data

    def get_tensor_model_parallel_group(self) -> Any:
        return self._grid.tp.group

    def get_tensor_model_parallel_rank(self) -> int:
        return self._grid.tp.rank

    def get_tensor_model_parallel_world_size(self) -> int:
        return self._grid.tp.size

    def get_tensor_model_parallel_src_rank(self) -> int:
        return self._grid.world.rank - self._grid.tp.rank

    def get_pipeline_model_parallel_group(self) -> Any:
        return self._grid.pipeline_group

    def get_pipeline_model_parallel_rank(self) -> int:
        return self._grid.stage

    def get_pipeline_model_parallel_world_size(self) -> int:
        return self._grid.layout.pipeline

    def get_model_parallel_group(self) -> Any:
        return self._grid.model_group

    def get_model_parallel_rank(self) -> int:
        return self._grid.model_group.rank()

    def get_model_parallel_world_size(self) -> int:
        return self._grid.model_group.size()

    def is_pipeline_first_stage(self, ignore_virtual: bool = False) -> bool:
        return self._grid.stage == 0

    def is_pipeline_last_stage(self, ignore_virtual: bool = False) -> bool:
        return self._grid.stage == self._grid.layout.pipeline - 1
