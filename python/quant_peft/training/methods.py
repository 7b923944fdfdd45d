"""What differs between LoRA, ReLoRA and quantization-aware training."""

import abc
import functools
from dataclasses import dataclass, field

import numpy as np

from quant_peft.adapters.adapter import Adapter, Layout
from quant_peft.adapters.factors import Factors
from quant_peft.checkpoints.checkpoint import Checkpoint
from quant_peft.checkpoints.layers import index_adapters, name_copy
from quant_peft.runtime.model import Model
from quant_peft.tensors.codes import read_values, read_weights
from quant_peft.tensors.files import Deferred, Tensors, is_float, map_tensors, write_tensors
from quant_peft.training.compilation import TrainingProgram
from quant_peft.training.model_folder import write_model
from quant_peft.training.recipe import Recipe
from quant_peft.training.relora import pack_master, restart
from quant_peft.training.run_folder import RunFolder
from quant_peft.training.trainer import Trainer


@dataclass
class Method(abc.ABC):
    base: Checkpoint
    recipe: Recipe
    program: TrainingProgram
    folder: RunFolder
    layout: Layout
    trainer: Trainer = field(init=False)

    @staticmethod
    def list_results(base: Checkpoint) -> list[str]:
        """The names of the files that it writes, apart from those for resuming."""
        return ["model.safetensors", "config.json", *base.read_side_files()]

    def start(self, model: Model, step: int) -> None:
        """Makes the trainer, for a run that has taken so many steps."""
        self.trainer = Trainer(model, seed=self.recipe.seed)

    def follow_update(self) -> bool:
        """Returns whether the new state must be saved now."""
        return False

    @abc.abstractmethod
    def follow_save(self) -> None:
        """Writes whatever result is due. It may be called again for the same checkpoint."""

    @property
    def is_finished(self) -> bool:
        return self.trainer.step == self.recipe.steps


class Lora(Method):
    @staticmethod
    def list_results(base: Checkpoint) -> list[str]:
        return ["adapter_config.json", "adapter_model.safetensors", "adapter.safetensors"]

    def start(self, model: Model, step: int) -> None:
        stored = read_weights(self.base.weight_files) if self.program.saved else {}
        first = {
            name_copy(name): read_values(stored[key]) for name, key in self.program.saved.items()
        }
        self.trainer = Trainer(model, seed=self.recipe.seed, weights=first)

    def follow_save(self) -> None:
        values = {name: array.read() for name, array in self.trainer.parameters.items()}
        sites = index_adapters(self.program.report)
        layers = {name: Factors.of_site(site, values) for name, site in sites.items()}
        saved = {name: values[name_copy(name)] for name in self.program.saved}
        linear = [self.program.layers[name] for name in sites if not layers[name].is_lookup]
        options = {
            **dict(zip(("base_model_name_or_path", "revision"), self.base.source, strict=True)),
            "use_rslora": self.recipe.rslora,
            "lora_dropout": self.recipe.dropout,
            "fan_in_fan_out": any(layer.contracted_axis == 0 for layer in linear),
        }
        Adapter(layers, options, saved).save(self.folder.path, self.layout)


class Relora(Method):
    """The last step ends with a restart too, so the result is the master weights alone."""

    def start(self, model: Model, step: int) -> None:
        # A run that was once finished has merged at that step too.
        merged = (int(path.stem.removeprefix("master-")) for path in self.folder.list_masters())
        merged_at = max((each for each in merged if each <= step), default=0)
        self._master = self.folder.locate_master(merged_at)
        if step == 0:
            widened = {
                name: Deferred(x.shape, np.dtype("f4"), functools.partial(x.astype, np.float32))
                for name, x in map_tensors(self.base.weight_files).items()
                if is_float(x.dtype)
            }
            write_tensors(self._master, widened)
        pack_master(model, self._master)
        super().start(model, step)

    def follow_update(self) -> bool:
        if self.trainer.step % self.recipe.restart and not self.is_finished:
            return False
        merged = self.folder.locate_master(self.trainer.step)
        restart(self.trainer, self.program.report, self._master, merged)
        self._master = merged
        return True

    def follow_save(self) -> None:
        for path in set(self.folder.list_masters()) - {self._master}:
            path.unlink()
        if self.is_finished:
            write_model(self.folder.path, self.base, map_tensors([self._master]), dtype="float32")


class QuantizationAware(Method):
    def start(self, model: Model, step: int) -> None:
        weights = map_tensors(self.base.weight_files)
        self.trainer = Trainer(model, seed=self.recipe.seed, weights=weights)

    def follow_save(self) -> None:
        """Trained weights stay in f32, since narrower ones could round to other codes."""
        if self.is_finished:
            trained = {
                name.removeprefix("weights/"): Deferred(array.shape, array.dtype, array.read)
                for name, array in self.trainer.parameters.items()
            }
            weights: Tensors = {**map_tensors(self.base.weight_files), **trained}
            write_model(self.folder.path, self.base, weights, dtype="float32")


def choose_method(recipe: Recipe) -> type[Method]:
    return QuantizationAware if recipe.method == "qat" else Relora if recipe.restart else Lora
