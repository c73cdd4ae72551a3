"""Generating many images: in batches on a GPU, with their texts encoded in groups."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, groupby
from typing import Any

lazy import torch
lazy from PIL.Image import Image

from poseadapter.layout import Layout
from poseadapter.sampling.settings import Settings
lazy from poseadapter.pipeline import PoseAdapterPipeline
lazy from poseadapter.sampling.placement import estimate_batch_size

type Job = tuple[Layout, Settings]

_TEXT_GROUP_SIZE = 32  # jobs whose texts are encoded together; their embeddings must fit in the pipeline's cache
_PER_IMAGE_ARGUMENTS = {"callback_on_step_end", "generator", "latents"}


def generate_images(pipe: PoseAdapterPipeline, jobs: Iterable[Job], **pipeline_kwargs: Any) -> Iterator[Image]:
    """Yield the image of each of `jobs` in order. Each equals that of `draw`, up to rounding on a GPU.

    `pipeline_kwargs` override the arguments of `pipe`. A callback, a generator or latents among them disable
    batching, so that they apply to each image.
    """
    for group in batched(jobs, _TEXT_GROUP_SIZE, strict=False):
        runs = [list(run) for _, run in groupby(group, partial(_get_batch_key, pipe))]
        batches = [
            batch for run in runs for batch in batched(run, _get_batch_size(pipe, run, pipeline_kwargs), strict=False)
        ]
        if len(batches) > 1 and hasattr(pipe.transformer, "_hf_hook"):  # each call would load the text encoders again
            _cache_texts(pipe, group, pipeline_kwargs)
        for batch in batches:
            yield from pipe(**_build_arguments(pipe, batch) | pipeline_kwargs).images


def _get_batch_key(pipe: PoseAdapterPipeline, job: Job) -> Hashable:
    """Return what the jobs of one call must share."""
    layout, settings = job
    # The kinds of control determine whether there is a draft, and fast mode's schedule.
    control = replace(settings.resolve_control(pipe, layout), object_passes=False).describe(layout)
    return replace(settings, seed=None), pipe.get_output_size(layout), control


def _get_batch_size(pipe: PoseAdapterPipeline, jobs: Sequence[Job], pipeline_kwargs: dict[str, Any]) -> int:
    # Each batch size would compile again.
    if _PER_IMAGE_ARGUMENTS & pipeline_kwargs.keys() or pipe.compile_options is not None:
        return 1
    size = pipe.get_output_size(jobs[0][0], pipeline_kwargs.get("width"), pipeline_kwargs.get("height"))
    return estimate_batch_size(pipe, size)


def _cache_texts(pipe: PoseAdapterPipeline, jobs: Sequence[Job], pipeline_kwargs: dict[str, Any]) -> None:
    by_key: dict[Hashable, list[Job]] = {}
    for job in jobs:
        by_key.setdefault(_get_batch_key(pipe, job), []).append(job)
    for matching_jobs in by_key.values():
        pipe.cache_text_embeddings(**_build_arguments(pipe, matching_jobs) | pipeline_kwargs)


def _build_arguments(pipe: PoseAdapterPipeline, jobs: Sequence[Job]) -> dict[str, Any]:
    generators = [torch.Generator().manual_seed(settings.seed or 0) for _, settings in jobs]
    return {"layout": [layout for layout, _ in jobs], "generator": generators, **jobs[0][1].to_pipeline_arguments(pipe)}
