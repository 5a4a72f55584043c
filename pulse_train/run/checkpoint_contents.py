"""What a run's checkpoints hold: the state that each step changes, and what stays the same."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from pulse_train.checkpoint.config_files import (
    adapter_files,
    config_files_of,
    frozen_tables_to_save,
)
from pulse_train.checkpoint.export import export_form, passed_through
from pulse_train.checkpoint.files import LazyTensor
from pulse_train.checkpoint.format import Checkpoint, Piece
from pulse_train.data.templates.base import Template
from pulse_train.engine.engine import STATE_KINDS, Engine
from pulse_train.model.roles import ParameterRole
from pulse_train.model.tensors import tensor_specs
from pulse_train.trainer.setup import RunSetup
from pulse_train.weights.base_check import origin_of


class CheckpointContents:
    def __init__(self, setup: RunSetup, template: Template | None) -> None:
        self._source = source = setup.model_source
        self._config, self._template, self._rank = setup.config, template, setup.mesh.world.rank
        tensors = tensor_specs(setup.model_config).values()
        self._frozen_tables = frozen_tables_to_save(source)
        self._constants = {
            t.name: t for t in tensors if t.role is ParameterRole.CONSTANT and not source.lora
        }
        trained = (tensor for tensor in tensors if tensor.trained)
        saved = [*trained, *self._frozen_tables, *self._constants.values()]
        self.shapes = {tensor.name: tensor.shape for tensor in saved}
        self._origin = origin_of(source.folder) if source.folder else {}
        #: On rank 0, what the export needs to know of the data. A script's data has no account.
        self.data_sets: dict[str, Any] = {}

    def start_from(self, checkpoint: Checkpoint | None) -> None:
        self._from_checkpoint = checkpoint is not None
        # The model holds these in the run's precision, which may be less than that of the files.
        origin = checkpoint.tensors() if checkpoint else self._source.weights
        self._constant_pieces: list[Piece] = [
            ("weight", tensor.whole, origin.read(tensor.whole))
            for tensor in self._constants.values()
        ]

    def live(self, engine: Engine) -> list[Piece]:
        """This rank's share of the engine's tensors, as views, which the next step changes."""
        pieces = [(kind, *piece) for kind in STATE_KINDS for piece in engine.owned(kind)]
        frozen = [] if self._source.lora else engine.owned_frozen()
        return pieces + [
            ("weight", *each) for each in frozen if each[0].name not in self._constants
        ]

    def unchanging(self) -> list[Piece]:
        """The tensors that come from the model's files, and not from the engine."""
        if self._rank:
            return []
        parts, weights = [table.whole for table in self._frozen_tables], self._source.weights
        return [*(("weight", part, weights.read(part)) for part in parts), *self._constant_pieces]

    def passed_through(self) -> Sequence[LazyTensor]:
        return [] if self._source.lora else passed_through(self._source)

    def description(self, iteration: int) -> dict[str, Any]:
        """The keys of the manifest that describe the model and its export."""
        return {
            "source": self._source.folders.record() | self._origin,
            "data": self.data_sets,
            "tied": self._source.spec.tied,
            "export_dtypes": {name: self._export_dtype(name, iteration) for name in self.shapes},
            **self._export_form,
        }

    @cached_property
    def config_files(self) -> Mapping[str, bytes]:
        if self._rank:
            return {}
        files = config_files_of(self._source, self._template)
        if self._source.lora:
            # With a config.json, transformers would take the folder for a whole model.
            del files["config.json"]
            files |= adapter_files(self._source, self._template)
        return files

    @cached_property
    def _export_form(self) -> dict[str, Any]:
        return export_form(self._source, self.shapes)

    def _export_dtype(self, name: str, iteration: int) -> str:
        """Trained weights keep the precision in which they were validated, others their own."""
        stored, untouched = self._source.stored_as(name), not (iteration or self._from_checkpoint)
        if untouched or stored == "fp32" or name in self._constants:
            return stored
        return self._config.precision
