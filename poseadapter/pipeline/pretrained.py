"""Loading and saving pipelines."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from diffusers import DiffusionPipeline, FlowMatchEulerDiscreteScheduler
from diffusers.configuration_utils import FrozenDict

from poseadapter.backbones import model_resolver
from poseadapter.backbones.families import check_variant, get_backbone, identify_family, load_backbone
from poseadapter.backbones.float8 import dequantize_float8_layers
from poseadapter.backbones.model_resolver import TRANSFORMER, ModelFiles
from poseadapter.backbones.patching import patch_attributes
from poseadapter.backbones.protocol import Backbone
from poseadapter.backbones.quantization import check_quantization, get_component_dtype, load_bitsandbytes_components
from poseadapter.backbones.single_file import load_transformer
from poseadapter.devices import choose_dtype
from poseadapter.errors import PoseAdapterError
from poseadapter.io import hub
from poseadapter.model import codec  # noqa: F401 (diffusers loads only imported classes
from poseadapter.model.adapter import PoseAdapterModel
from poseadapter.model.backbone_weights import LORA_NAME, use_fine_tuned_weights
from poseadapter.pipeline.loaders import AdapterMixin


class ModelMetadata(NamedTuple):
    """The metadata in a model's config files, which is read before any weights are downloaded."""

    family: Backbone
    model_index: dict[str, Any]
    distilled: bool | None  # None if the files are inconclusive


class PretrainedMixin(AdapterMixin):
    """The methods of `PoseAdapterPipeline` that load and save it."""

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | Path,
        base_model: str | Path | None = None,
        quantize: str | None = None,
        **kwargs: Any,
    ) -> Self:
        """Load a backbone from a directory, a Hub id, the name "demo", or a single file with its `base_model`.

        The dtype defaults to that of `choose_dtype` for a CUDA GPU, and to float32 without one. Quantised weights stay
        quantised, and `quantize="nf4"` quantises the transformer and the T5 or Qwen text encoder while loading.
        """
        files = model_resolver.find_model(pretrained_model_name_or_path, base_model)
        check_quantization(quantize)
        family, index, distilled = cls.read_metadata(files, **kwargs)
        # With no dtype, transformers keeps the stored one and diffusers does not, and mixed dtypes cannot run.
        dtype: Any = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None)
        dtype = dtype or choose_dtype(torch.device("cuda"), allow_float16=family.supports_float16)
        if TRANSFORMER not in kwargs:
            kwargs.setdefault("is_distilled", distilled)
        with _translate_download_errors(files.pipeline):
            if files.base_model:
                config = family.transformer_class.load_config(
                    files.pipeline, subfolder=TRANSFORMER, **hub.select_download_options(kwargs)
                )
                config.pop("quantization_config", None)  # it describes the base model's weights
                transformer_dtype = get_component_dtype(dtype, TRANSFORMER)
                kwargs[TRANSFORMER] = load_transformer(Path(files.source), family, config, transformer_dtype, quantize)
                kwargs[TRANSFORMER].register_to_config(_base_name_or_path=files.base_model)
                kwargs.setdefault("pose_adapter", None)
            kwargs |= load_bitsandbytes_components(files.pipeline, index, dtype, quantize, kwargs)
            pipe = super(PretrainedMixin, cls.get_family_class(family.name)).from_pretrained(
                files.pipeline, dtype=dtype, **kwargs
            )
        pipe._reapply_fine_tuned_weights()
        return pipe

    @classmethod
    def from_single_file(
        cls, pretrained_model_link_or_path: str | Path, config: str | None = None, **kwargs: Any
    ) -> Self:
        """Load a single-file checkpoint. `config`, or `base_model`, is the model that supplies all the rest."""
        return cls.from_pretrained(pretrained_model_link_or_path, **{"base_model": config} | kwargs)

    @classmethod
    def read_metadata(cls, files: ModelFiles, **kwargs: Any) -> ModelMetadata:
        """Read the config of `files`, and raise for an unsupported family. `kwargs` may hold Hub options."""
        with _translate_download_errors(files.pipeline):
            index = cls.load_config(files.pipeline, **hub.select_download_options(kwargs))
            check_variant(files.source)
            family = load_backbone(identify_family(files.pipeline, index))
            distilled = index.get("is_distilled")
            if files.base_model and family.recipe.is_distilled(Path(files.source).stem):
                distilled = True
            if distilled is None:
                distilled = family.recipe.is_distilled(model_resolver.get_portable_name(files.pipeline))
            if distilled is None and family.recipe.distilled_by_shift:
                scheduler_config = FlowMatchEulerDiscreteScheduler.load_config(
                    files.pipeline, subfolder="scheduler", **hub.select_download_options(kwargs)
                )
                distilled = family.recipe.distilled_by_shift.get(scheduler_config.get("shift"))
        return ModelMetadata(family, index, distilled)

    @classmethod
    def from_pipe(cls, pipeline: DiffusionPipeline, **kwargs: Any) -> Self:
        """Share the components of `pipeline`. They keep their dtype unless `dtype` is passed."""
        # Diffusers' method would cast every component to float32, in the source pipeline too.
        pipeline_class = cls.get_family_class(get_backbone(pipeline).name)
        dtype = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None)
        available = {**pipeline.config, **pipeline.components}
        shared = pipeline_class(
            **{name: available[name] for name in pipeline_class._get_signature_types() if name in available} | kwargs
        )
        return shared if dtype is None else shared.to(dtype=dtype)

    @classmethod
    def demo(cls, dtype: torch.dtype = torch.float32) -> Self:
        """Load the bundled miniature with its adapter. It needs no download, and generates only toys."""
        pipe = cls.from_pretrained(model_resolver.DEMO, dtype=dtype)
        pipe.load_pose_adapter(model_resolver.DEMO_ADAPTER)
        return pipe

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        """Save as in diffusers, with no local path in any file, and the backbone without its fine-tuned weights."""
        models = [component for component in self.components.values() if isinstance(component, torch.nn.Module)]
        if loras := {name for model in models for name in getattr(model, "peft_config", ())} - {LORA_NAME}:
            raise PoseAdapterError(
                f"A pipeline's directory cannot hold a LoRA ({', '.join(sorted(loras))}). Call unload_lora_weights() "
                "first, after fuse_lora() if you want it in the weights."
            )
        if getattr(self.transformer, "quantization_method", None) == "gguf":
            raise PoseAdapterError(
                "A pipeline's directory cannot hold a GGUF transformer. Keep the .gguf file instead."
            )
        dequantize_float8_layers(self.transformer)
        owners: list[Any] = [self, *(getattr(model, "_orig_mod", model) for model in models)]
        configs = [
            (owner, "_internal_dict", _remove_paths(owner.config))
            for owner in owners
            if "_internal_dict" in vars(owner)
        ]
        if self.pose_adapter is not None:  # diffusers imports the listed module, so it is never that of a subclass
            entry = {"pose_adapter": (PoseAdapterModel.__module__, PoseAdapterModel.__name__)}
            configs.append((self, "_internal_dict", _remove_paths({**self.config, **entry})))
        with use_fine_tuned_weights(self.transformer, None), patch_attributes(configs):
            super().save_pretrained(str(save_directory), *args, **kwargs)


def _translate_download_errors(source: str) -> AbstractContextManager[None]:
    return nullcontext() if Path(source).is_dir() else hub.translate_download_errors(source)


def _remove_paths(config: dict[str, Any]) -> FrozenDict:
    return FrozenDict(model_resolver.remove_config_paths(config))
