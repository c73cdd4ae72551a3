"""Saving and loading of adapters, and their compatibility with a backbone."""

import inspect
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import huggingface_hub
from diffusers import ConfigMixin, ModelMixin

from poseadapter.backbones import model_resolver
from poseadapter.backbones.families import FAMILIES, get_backbone
from poseadapter.backbones.model_resolver import INDEX_NAME, LORA_FILE, TRANSFORMER
from poseadapter.errors import PoseAdapterError
from poseadapter.io import hub
from poseadapter.io.files import PARTIAL_SUFFIX, read_json, read_text, sync_to_disk, translate_disk_full_errors
from poseadapter.io.user_code import import_user_object
from poseadapter.model.backbone_weights import FineTunedWeights
from poseadapter.model.model_card import MODEL_CARD_NAME, stage_model_card

FORMAT_VERSION = 2  # 2 added the field and `control_blocks`
TARGET_KEY = "_target_"  # the import path of a user's subclass, in training settings and in config.json
_WEIGHTS_PATTERN = "diffusion_pytorch_model*"
_FINE_TUNED_PATTERNS = LORA_FILE, f"{TRANSFORMER}/config.json", f"{TRANSFORMER}/{_WEIGHTS_PATTERN}"


def get_backbone_metadata(transformer: Any) -> dict[str, Any]:
    """Return the adapter config entries that identify the backbone of `transformer`. They contain no paths."""
    source, base = model_resolver.get_model_source(transformer), transformer.config.get("_base_name_or_path")
    return {
        "backbone": model_resolver.get_model_name(transformer),
        "base_model": base and model_resolver.get_portable_name(base),
        "family": get_backbone(transformer).name,
        "backbone_fingerprint": source and model_resolver.compute_backbone_fingerprint(Path(source)),
    }


class StoredAdapter(ModelMixin, ConfigMixin):
    """The base class of `PoseAdapterModel` that implements saving, loading and the compatibility check."""

    fine_tuned_weights: FineTunedWeights | None = None  # the LoRA or transformer trained with the adapter
    model_card: str | None = None  # the README.md that the adapter was loaded with

    def __init__(self, format_version: int | None) -> None:
        super().__init__()
        if (format_version or FORMAT_VERSION) > FORMAT_VERSION:
            raise PoseAdapterError(
                f"Expected adapter format <= {FORMAT_VERSION}, got {format_version}. Upgrade PoseAdapter to load it."
            )
        self.register_to_config(format_version=FORMAT_VERSION)

    @classmethod
    def get_target(cls) -> str | None:
        """Return the import path of this class if it is a user's subclass of `PoseAdapterModel`, or else None."""
        return None if StoredAdapter in cls.__bases__ else f"{cls.__module__}.{cls.__qualname__}"

    @classmethod
    def resolve_subclass(cls, target: type[Self] | str | None, setting: str) -> type[Self]:
        """Return the subclass or import path `target` as a class, or this class for None. Errors name `setting`."""
        remedy = "Write MODULE.CLASS, such as models.MyAdapter for the class MyAdapter in ./models.py."
        subclass = import_user_object(target, setting, remedy) if isinstance(target, str) else target or cls
        if not (isinstance(subclass, type) and issubclass(subclass, cls)):
            raise PoseAdapterError(f"{setting}={target} is not a subclass of {cls.__name__}. {remedy}")
        return subclass

    @classmethod
    def get_init_parameters(cls) -> dict[str, inspect.Parameter]:
        """Return the named parameters of `__init__`, including those that `**kwargs` passes to a base class."""
        parameters: dict[str, inspect.Parameter] = {}
        for init in (vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base)):
            _, *signature = inspect.signature(init).parameters.values()
            named = [item for item in signature if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]
            parameters = {item.name: item for item in named} | parameters
            if not any(item.kind == item.VAR_KEYWORD for item in signature):
                break
        return parameters

    @staticmethod
    def _get_init_keys(input_class: Any) -> set[str]:
        """List the config keys to pass to `input_class`. Diffusers' own list omits those that `**kwargs` receives."""
        return {"self", *input_class.get_init_parameters()}

    def check_compatible(self, transformer: Any) -> None:
        """Raise if `transformer` has a different family or shape. A fine-tune of the same shape is compatible."""
        backbone = get_backbone(transformer)
        actual: dict[str, Any] = backbone.denoiser.get_shape(transformer)._asdict() | {"family": backbone.name}
        expected: dict[str, Any] = {key: self.config[key] for key in actual}
        if expected | {"family": expected["family"] or backbone.name} != actual:  # `family` is optional
            expected_name = self.config.backbone or "another backbone"
            actual_name = model_resolver.get_model_name(transformer) or "this one"
            raise PoseAdapterError(
                f"The adapter was made for {expected_name} ({_describe_shape(**expected)}) and "
                f"does not fit {actual_name} ({_describe_shape(**actual)}). "
                "Load the backbone that it was made for, or train an adapter for this one."
            )

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | Path,
        subfolder: str | None = None,
        adapter_class: type[Self] | str | None = None,
        **kwargs: Any,
    ) -> Self:
        """Load an adapter and its fine-tuned LoRA or transformer weights from a directory or a hub id.

        A subclass's adapter loads through that subclass, or with `adapter_class` set to it or to its import path. The
        class that config.json names is never imported.
        """
        if adapter_class is not None:
            subclass = cls.resolve_subclass(adapter_class, "adapter_class")
            return subclass.from_pretrained(pretrained_model_name_or_path, subfolder, **kwargs)
        hub_options = {name: kwargs.pop(name) for name in hub.DOWNLOAD_OPTIONS if name in kwargs}
        directory = model_resolver.resolve_adapter_directory(pretrained_model_name_or_path, subfolder, **hub_options)
        target = read_json(directory / cls.config_name).get(TARGET_KEY)
        if target and str(target).rpartition(".")[2] != cls.__name__:
            raise PoseAdapterError(
                f"{pretrained_model_name_or_path} was trained with the class {target!r:.100}, not {cls.__name__}. If "
                "you trust that code, name it with --adapter-class MODULE.CLASS, with adapter_class= in Python, or "
                "with model._target_= in training."
            )
        return_loading_info = kwargs.pop("output_loading_info", False)
        try:
            adapter, loading_info = super().from_pretrained(
                directory, **kwargs | {"use_safetensors": True, "output_loading_info": True}
            )
        except (OSError, ValueError) as error:
            raise PoseAdapterError(f"{directory} could not be loaded: {error}") from None
        if bad_keys := [
            *loading_info["missing_keys"],
            *loading_info["unexpected_keys"],
        ]:  # diffusers would leave them random
            raise PoseAdapterError(f"The weights in {directory} do not match its config.json at {bad_keys[0]}.")
        adapter.fine_tuned_weights = FineTunedWeights.read(directory)
        if (directory / MODEL_CARD_NAME).is_file():
            adapter.model_card = read_text(directory / MODEL_CARD_NAME)
        return (adapter, loading_info) if return_loading_info else adapter  # type: ignore[return-value]

    def to_json_string(self) -> str:
        """Serialize the config without the path that diffusers adds when it loads a model.

        `_class_name` identifies an adapter's directory, so a subclass is recorded under `TARGET_KEY` instead.
        """
        config = model_resolver.remove_config_paths(json.loads(super().to_json_string()))
        config |= {"_class_name": "PoseAdapterModel", TARGET_KEY: self.get_target()}
        if config[TARGET_KEY] is None:
            del config[TARGET_KEY]
        return json.dumps(config, indent=2) + "\n"

    def save_pretrained(
        self, save_directory: str | Path, is_main_process: bool = True, push_to_hub: bool = False, **kwargs: Any
    ) -> None:
        """Save the adapter and its fine-tuned weights to `save_directory`, replacing any adapter that is there.

        The arguments are those of diffusers, but a repository that `push_to_hub=True` creates is private by default.
        """
        directory = Path(save_directory)
        if not is_main_process:
            return
        old_files = {
            file
            for pattern in (self.config_name, _WEIGHTS_PATTERN, *_FINE_TUNED_PATTERNS)
            for file in directory.glob(pattern)
        }
        if (directory / INDEX_NAME).exists() or (old_files and not model_resolver.is_adapter_directory(directory)):
            raise PoseAdapterError(f"{directory} contains another kind of model. Save the adapter in a new directory.")
        if any(weight.is_meta for weight in self.parameters()):
            raise PoseAdapterError("The adapter's weights are offloaded. Call the pipeline's remove_all_hooks() first.")
        names = "repo_id", "commit_message", "private", "token", "create_pr"
        push_options = {"repo_id": directory.name} | {name: kwargs.pop(name) for name in names if name in kwargs}
        directory.mkdir(parents=True, exist_ok=True)
        with translate_disk_full_errors(directory), TemporaryDirectory(PARTIAL_SUFFIX, ".", directory) as name:
            super().save_pretrained(name, **kwargs)
            if self.fine_tuned_weights:
                self.fine_tuned_weights.write(Path(name))
            if self.model_card and not (directory / MODEL_CARD_NAME).exists():
                Path(name, MODEL_CARD_NAME).write_bytes(self.model_card.encode())
            new_files = {directory / file.relative_to(name): file for file in Path(name).rglob("*") if file.is_file()}
            for file in old_files - new_files.keys():
                file.unlink()
            for destination, file in new_files.items():
                destination.parent.mkdir(exist_ok=True)
                sync_to_disk(file.replace(destination))
        if (directory / TRANSFORMER).is_dir() and not any((directory / TRANSFORMER).iterdir()):
            (directory / TRANSFORMER).rmdir()
        if push_to_hub:
            self.push_to_hub(**push_options, variant=kwargs.get("variant"))

    def push_to_hub(self, repo_id: str, *args: Any, **kwargs: Any) -> str:
        """Upload the adapter to `repo_id` as diffusers does. A new repository is private unless `private=False`."""
        return super().push_to_hub(repo_id, *args, **({"private": True} | kwargs))

    def _upload_folder(
        self, working_dir: str | Path, repo_id: str, subfolder: str | None = None, **options: Any
    ) -> Any:
        """Upload `working_dir` in one commit that also deletes the stale files of a previous adapter."""
        index = Path(subfolder or "", INDEX_NAME).as_posix()
        if huggingface_hub.file_exists(repo_id, index, token=options.get("token")):
            raise PoseAdapterError(f"{repo_id} contains a full pipeline. Push the adapter to a separate repository.")
        if self.model_card:
            stage_model_card(self.model_card, Path(working_dir), repo_id, subfolder, options.get("token"))
        stale = [_WEIGHTS_PATTERN, *_FINE_TUNED_PATTERNS]
        return huggingface_hub.upload_folder(
            repo_id=repo_id, folder_path=working_dir, path_in_repo=subfolder, delete_patterns=stale, **options
        )


def _describe_shape(family: str | None, blocks: int, heads: int, head_size: int, caption_width: int) -> str:
    title = f"{FAMILIES[family].title if family in FAMILIES else family}, " if family else ""
    return f"{title}{blocks} blocks, {heads} heads of {head_size}, caption width {caption_width}"
