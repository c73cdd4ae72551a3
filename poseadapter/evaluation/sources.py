"""Sources of the images to score: existing files or a generative model."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from poseadapter.backbones import model_resolver
from poseadapter.backbones.patching import patch_attributes
from poseadapter.errors import PoseAdapterError
from poseadapter.evaluation.benchmark import Benchmark, find_aspect_mismatches, get_ground_truth_images, raise_on_errors
from poseadapter.evaluation.evaluators import Evaluators
from poseadapter.evaluation.file_names import match_images
from poseadapter.evaluation.layout_description import add_layout_description
from poseadapter.evaluation.scoring import Record
from poseadapter.evaluation.selection import generate_best_of_n
from poseadapter.io.files import read_json, write_unique_file
from poseadapter.io.fingerprints import hash_file, hash_json
from poseadapter.io.images import encode_png, open_image
from poseadapter.io.user_code import compute_code_fingerprint
from poseadapter.layout import Layout
from poseadapter.sampling import (
    ModelOptions,
    Settings,
    check_layout,
    create_record,
    load_pipeline,
    print_control_modes,
    resolve_model_paths,
    save_image,
)
from poseadapter.sampling.description import describe_model
from poseadapter.sampling.sources import compute_model_digests
lazy from poseadapter.pipeline import PoseAdapterPipeline

# The entries of a description that the images' job record omits: a renamed model resumes if its weights are equal.
REPORT_ONLY_KEYS = ("backbone", "adapter", "lora", "controlnet_name", "control", "describe_layout")


@dataclass
class FileImageSource:
    """Existing image files, one per case. `square` means that each layout was letterboxed in a square image."""

    name: str
    files: Sequence[Path]
    square: bool = False

    @classmethod
    def from_directory(cls, benchmark: Benchmark, directory: Path, frame: str | None = None) -> FileImageSource:
        """Match the images in `directory`. `frame` is required if their aspect ratios differ from the layouts'."""
        files = _validate_image_files(match_images(benchmark.cases, directory))
        if frame != "native":
            raise_on_errors(
                "These images are not square"
                if frame
                else "These images differ in shape from their layouts. Pass --frame square if each layout was "
                "centred in a square, as `evaluate` does, or --frame native if its boxes span the whole image",
                find_aspect_mismatches(benchmark.cases, files, square=bool(frame)),
            )
        return cls(directory.resolve().name, files, frame == "square")

    @classmethod
    def from_ground_truth(cls, benchmark: Benchmark) -> FileImageSource:
        """Use the ground-truth images of `benchmark`."""
        return cls("the benchmark's own images", _validate_image_files(get_ground_truth_images(benchmark.cases)))

    def describe_inputs(self) -> Record:
        """Return the inputs that a resumed run must match."""
        return {"pictures": hash_json([hash_file(file) for file in self.files])}

    def load(self, device: str | None) -> Record:
        """Return the description of this source for the report. There is no model to load."""
        return {"pictures": self.name}

    def iter_image_paths(self, layouts: Mapping[int, Layout]) -> Iterator[Path]:
        """Yield the image path for each case index in `layouts`."""
        return (self.files[index] for index in layouts)


class GeneratedImageSource:
    """Images that `model`, a pipeline or the options that load one, generates into `directory`.

    Case i uses seed + i on every rank. `describe_layout` extends the prompts for generation, but not for scoring.
    """

    pipe: PoseAdapterPipeline
    evaluators: Evaluators  # used to rank the `best_of` candidates

    def __init__(
        self,
        benchmark: Benchmark,
        directory: Path,
        model: ModelOptions | PoseAdapterPipeline,
        settings: Settings,
        square: bool = True,
        best_of: int = 1,
        describe_layout: bool = False,
    ) -> None:
        self.directory, self.settings, self.square = directory, settings, square
        self.best_of, self.describe_layout = best_of, describe_layout
        self.files = [directory / f"{case.name}.png" for case in benchmark.cases]
        if (settings.seed or 0) + len(self.files) >= 2**63:
            raise PoseAdapterError(
                f"--seed is too large: expected seed + {len(self.files)} layouts < 2**63, got {settings.seed}."
            )
        self.layouts = [case.layout for case in benchmark.cases]
        self.options: ModelOptions | None = None
        self.adapter: Path | None = None
        if isinstance(model, ModelOptions):
            self.options = model
            self._check_layouts(benchmark, model)
        elif isinstance(model, PoseAdapterPipeline):
            self.pipe = model
        else:
            raise PoseAdapterError(
                f"Expected a PoseAdapterPipeline or a directory of images to evaluate, got {type(model).__name__}."
            )

    def _check_layouts(self, benchmark: Benchmark, options: ModelOptions) -> None:
        backbone, self.adapter = resolve_model_paths(options)
        if self.describe_layout and model_resolver.read_local_index(backbone).get("vocabulary"):
            raise PoseAdapterError(
                "--describe-layout needs words that are not in this miniature's vocabulary. Omit it."
            )
        resolved_options = replace(
            options, model=backbone, base_model=None, adapter=str(self.adapter) if self.adapter else None
        )
        for case in benchmark.cases:
            try:
                check_layout(case.fit_layout_to_frame(self.square), resolved_options, self.settings.negative_prompt)
            except PoseAdapterError as error:
                raise PoseAdapterError(f"{case.name}: {error}") from None

    def describe_inputs(self) -> Record:
        """Return the inputs that a resumed run must match. The weights are checked after loading."""
        return {
            "pictures": "sampled",
            "best_of": self.best_of if self.best_of > 1 else None,
            "describe_layout": self.describe_layout or None,
        }

    def load(self, device: str | None) -> Record:
        """Load the pipeline on `device`, and return a description of everything that determines its images."""
        if options := self.options:
            self.pipe = load_pipeline(replace(options, device=device))
            description = {
                "adapter": self.adapter and model_resolver.get_portable_name(self.adapter),
                "lora": options.lora and model_resolver.get_portable_name(options.lora),
                "adapter_config": hash_json(self.read_adapter_config())[:16],
            }
        else:
            options, description = ModelOptions(speedup=self.pipe.speedup), _describe_pipeline_state(self.pipe)
        print_control_modes(self.pipe, ((layout, self.settings) for layout in self.layouts))
        self.settings = self.settings.with_defaults(self.pipe)
        if (adapter := self.pipe.pose_adapter) is not None and adapter.get_target():
            description["adapter_code"] = compute_code_fingerprint(type(adapter))
        return {
            "backbone": model_resolver.get_model_name(self.pipe.transformer),
            **description,
            **describe_model(self.pipe, options, self.settings),
            "controlnet_name": self.pipe.controlnet_name
            and model_resolver.get_portable_name(self.pipe.controlnet_name),
            "control": "; ".join(
                dict.fromkeys(self.settings.describe_control(self.pipe, item) for item in self.layouts)
            ),
            "describe_layout": self.describe_layout,
        }

    def read_adapter_config(self) -> Record:
        """Return the public settings of the adapter that `options` selects, if any."""
        config = read_json(self.adapter / "config.json") if self.adapter else {}
        return {key: value for key, value in config.items() if not key.startswith("_")}

    def iter_image_paths(self, layouts: Mapping[int, Layout]) -> Iterator[Path]:
        """Yield the image path for each case index in `layouts`, generating those that no previous run saved."""
        jobs = {
            index: (
                add_layout_description(layout) if self.describe_layout else layout,
                replace(self.settings, seed=(self.settings.seed or 0) + index),
            )
            for index, layout in layouts.items()
            if not (self.files[index].exists() and self.files[index].stat().st_size)
        }
        results = generate_best_of_n(self.best_of, self.pipe, list(jobs.values()), self.evaluators)
        digests = compute_model_digests(self.options) if self.options else {}
        for index in layouts:
            file = self.files[index]
            if index in jobs:
                file.unlink(missing_ok=True)  # A run killed while saving leaves an empty file.
                with patch_attributes([(self.pipe, "_progress_bar_config", {"disable": True})]):
                    image, settings = next(results)
                if self.options:
                    record = create_record(self.pipe, jobs[index][0], settings, self.options, model_digests=digests)
                    save_image(image, file.parent, file.stem, record)
                else:  # no options could load the caller's pipeline again, so the PNG has no record
                    write_unique_file(file.parent, file.stem, ".png", encode_png(image))
            yield file


def _describe_pipeline_state(pipe: PoseAdapterPipeline) -> Record:
    """Describe the state of `pipe` that a caller can change without changing its weights."""

    def hash_config(component: Any) -> str:
        config = json.loads(component.to_json_string())
        return hash_json({key: value for key, value in config.items() if key == "_class_name" or key[0] != "_"})[:16]

    modules = [module for module in pipe.components.values() if hasattr(module, "modules")]
    lora_scales = [
        [layer.disable_adapters, layer.merged_adapters, [layer.scaling.get(name) for name in layer.active_adapters]]
        for module in modules
        for layer in module.modules()
        if hasattr(layer, "lora_A")
    ]
    return {
        "adapter_config": None if pipe.pose_adapter is None else hash_config(pipe.pose_adapter),
        "scheduler": hash_config(pipe.scheduler),
        "lora_scales": hash_json(lora_scales)[:16] if lora_scales else None,
    }


def _validate_image_files(files: list[Path]) -> list[Path]:
    """Check that all `files` decode, and return them. Repairing one later would change the run's inputs."""
    errors = []
    for file in files:
        try:
            open_image(file)
        except PoseAdapterError as error:
            errors.append(str(error))
    raise_on_errors("Unreadable images", errors)
    return files
