"""Model loading and inference for the API."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache, lru_cache
from http import HTTPStatus
from typing import Any

import numpy as np
from PIL import Image

from poseadapter import editing, planner, sampling, turntable
from poseadapter.backbones import model_resolver
from poseadapter.errors import PoseAdapterError, require_extra
from poseadapter.io.images import encode_png
from poseadapter.layout import Layout
from poseadapter.rendering.guide import render_guide
from poseadapter.sampling.records import encode_png_with_record
from poseadapter.sampling.sources import compute_model_digests
from poseadapter.web.api.jobs import SHUTDOWN_ERROR, Job, JobQueue
from poseadapter.web.api.schemas import CheckResult, EditRequest, SceneRequest, TurntableRequest
from poseadapter.web.http_errors import ApiError
lazy from poseadapter.detecting import TOY_DETECTOR, LayoutDetector
lazy from poseadapter.pipeline import PoseAdapterPipeline
lazy from poseadapter.pipeline.controlnet import create_draft_config
lazy from poseadapter.web.api.validation import RequestValidator

GUIDE_SIDE = 512
TURNTABLE_FPS = 10


class ModelService:
    """Runs inference. It is created before the pipeline loads, so that the server can respond during loading.

    Images are generated sequentially on `generation_executor`. The planner and the detector load lazily and share
    `auxiliary_executor`, so that a slow plan does not block image generation. If `has_model` is false, no
    pipeline will be loaded, and each request that needs one fails.
    """

    def __init__(
        self,
        options: sampling.ModelOptions,
        planner_options: planner.PlannerOptions,
        detector_options: dict[str, str | None] | None = None,
        has_model: bool = True,
    ) -> None:
        backbone, _ = sampling.resolve_model_paths(options)
        self.options, self._planner_options, self._detector_options = options, planner_options, detector_options or {}
        self._model_digests = compute_model_digests(options)  # computed now: training may overwrite it later
        self.name = model_resolver.get_portable_name(options.model or options.adapter or model_resolver.DEMO)
        self.planner_name = model_resolver.get_portable_name(planner_options.name)
        self.is_miniature = bool(model_resolver.read_local_index(backbone).get("vocabulary"))
        self.limits = planner.Limits.from_demo() if self.is_miniature else planner.Limits()
        self.has_model, self.instance_id = has_model, uuid.uuid4().hex
        self.jobs = JobQueue()
        self.generation_executor, self.auxiliary_executor = (
            ThreadPoolExecutor(1, "generation"),
            ThreadPoolExecutor(1, "auxiliary"),
        )
        self.validation_executor = ThreadPoolExecutor(1, "validation")  # one thread keeps the order of arrival
        self.pipeline_future: Future[PoseAdapterPipeline] = Future()
        self.pipeline_future.set_running_or_notify_cancel()  # a cancelled request must not cancel this future
        self._get_llm = cache(lambda: self._load_auxiliary_model(lambda: planner.load_llm(planner_options)))
        self._get_detector = lru_cache(1)(lambda names: self._load_auxiliary_model(lambda: self._load_detector(names)))

    def start(self, pipe: PoseAdapterPipeline) -> None:
        """Set the loaded pipeline to `pipe`, which unblocks the waiting requests."""
        pipe.set_progress_bar_config(disable=True)
        self.options = replace(self.options, dtype=str(pipe.transformer.dtype).removeprefix("torch."))
        self._validator = RequestValidator(pipe)
        self.pipeline_future.set_result(pipe)

    def close(self) -> None:
        """Fail every waiting request with 503, and cancel the running job."""
        if not self.pipeline_future.done():
            self.pipeline_future.set_exception(ApiError(*SHUTDOWN_ERROR))
        self.jobs.cancel_all()

    async def wait_for_pipeline(self, job: Job) -> None:
        """Return when the pipeline has loaded. Raise `ApiError` if `job` is cancelled, or if there is no model."""
        if not self.has_model:
            message = "This request needs a model, and the server was started with --no-model. Restart it without that."
            raise ApiError(HTTPStatus.NOT_IMPLEMENTED, message)
        await job.wait(self.pipeline_future)

    @property
    def pipe(self) -> PoseAdapterPipeline:
        return self.pipeline_future.result()

    def check_request(self, request: SceneRequest) -> CheckResult:
        """Validate `request` against the model and return its resolved settings. Problems include the object index."""
        layout, settings = request.layout, request.to_settings().with_defaults(self.pipe)
        config = self._validator.parse_request(layout, settings)
        resolved_settings = asdict(settings) | {"margin": editing.DEFAULT_MARGIN}
        return CheckResult(
            model=self.name,
            size=config.size,
            control=config.control.describe(layout),
            notes=list(config.control.iter_notes(layout)),
            settings={key: value for key, value in resolved_settings.items() if type(value) in (int, float)},
        )

    def check_scene(self, request: SceneRequest) -> CheckResult:
        """Validate `request` as `check_request` does, and also require a non-empty prompt."""
        if not request.layout.full_prompt:
            raise PoseAdapterError('There is nothing to generate. Add "objects", a "background" or a "prompt".')
        return self.check_request(request)

    def check_turntable(self, request: TurntableRequest) -> None:
        self._list_frame_layouts(request)
        self.check_request(request)

    def check_edit(self, request: EditRequest) -> None:
        if request.layout.background != request.before.background:
            raise PoseAdapterError("An edit changes only objects: `layout` and `before` must have the same background.")
        editing.find_affected_boxes(request.before, request.layout)
        # The output size is that of the input image.
        layout = request.layout.to_projection().replace(width=None, height=None, aspect=None)
        self.check_request(request.model_copy(update={"layout": layout}))

    def generate_image(self, request: SceneRequest, job: Job) -> bytes:
        settings = request.to_settings().with_defaults(self.pipe)
        on_step = job.create_step_callback(self._count_denoising_loops(request))
        with self._free_hooks_on_error():
            image = sampling.draw(self.pipe, request.layout, settings, callback_on_step_end=on_step)
        return self._encode_png(image, request.layout, settings)

    def edit_image(self, image: Image.Image, request: EditRequest, job: Job) -> bytes:
        before, settings = request.before, request.to_settings().with_defaults(self.pipe)
        after = editing.with_image_aspect(editing.drop_stale_prompt(before, request.layout), image.size)
        margin = editing.DEFAULT_MARGIN if request.margin is None else request.margin
        with self._free_hooks_on_error():
            edited = editing.edit(self.pipe, image, before, after, settings, margin, job.create_step_callback())
        return self._encode_png(edited, after, settings, edited=True)

    def generate_turntable(self, request: TurntableRequest, job: Job) -> bytes:
        layouts = self._list_frame_layouts(request)
        on_step = job.create_step_callback(len(layouts) * self._count_denoising_loops(request))
        with self._free_hooks_on_error():
            frames = list(
                turntable.draw_frames(self.pipe, layouts, request.to_settings(), callback_on_step_end=on_step)
            )
        return turntable.gif(frames, TURNTABLE_FPS)

    def render_guide_preview(self, layout: Layout) -> bytes:
        shape = layout.compute_size(GUIDE_SIDE, multiple=1)
        width, height = (max(1, round(side * GUIDE_SIDE / max(shape))) for side in shape)
        guide = render_guide(layout, (width, height), toys=self.is_miniature)
        guide.image.putalpha(Image.fromarray(np.round(255 * guide.coverage).astype(np.uint8)))
        return encode_png(guide.image)

    def plan_layout(self, instruction: str) -> Layout:
        return planner.plan(instruction, self._get_llm(), self.limits)

    def detect_layout(self, image: Image.Image, categories: Sequence[str]) -> Layout:
        require_extra("dataset", "scipy")
        return self._get_detector(tuple(name.strip() for name in categories if name.strip()))(image)

    def _count_denoising_loops(self, request: SceneRequest) -> int:
        """Return 2 if an image of `request` starts as a smaller ControlNet draft, and otherwise 1."""
        config = self.pipe.parse_call(request.layout, **request.to_settings().to_pipeline_arguments(self.pipe))
        return 2 if create_draft_config(config, self.pipe.defaults["resolution"]) else 1

    def _list_frame_layouts(self, request: TurntableRequest) -> list[Layout]:
        return turntable.sweep(request.layout, request.object, request.frames, toys=self.is_miniature)

    def _load_detector(self, categories: Sequence[str]) -> LayoutDetector:
        models: dict[str, Any] = ({"detector": TOY_DETECTOR} if self.is_miniature else {}) | self._detector_options
        return LayoutDetector(categories, device=self._planner_options.device, **models)

    def _load_auxiliary_model[Model](self, load: Callable[[], Model]) -> Model:
        """Call `load` on the generation thread: loading temporarily changes torch's default dtype."""
        return self.generation_executor.submit(load).result()

    def _encode_png(
        self, image: Image.Image, layout: Layout, settings: sampling.Settings, edited: bool = False
    ) -> bytes:
        record = sampling.create_record(self.pipe, layout, settings, self.options, edited, self._model_digests)
        return encode_png_with_record(image, record, base_names=True)

    @contextmanager
    def _free_hooks_on_error(self) -> Iterator[None]:
        """Offload the models after an exception, since an interrupted pipeline call leaves one on the GPU."""
        try:
            yield
        except Exception:
            self.pipe.maybe_free_model_hooks()
            raise
