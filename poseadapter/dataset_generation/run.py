"""Load the pipeline and the evaluators, and run a dataset generation job."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from PIL.Image import Image
lazy import torch

from poseadapter.data.building import DatasetBuildStats
from poseadapter.dataset_generation.job import GenerationJob
from poseadapter.errors import PoseAdapterError
from poseadapter.evaluation.options import DISABLED, EvaluatorOptions
from poseadapter.evaluation.selection import load_required_evaluators
from poseadapter.layout import Layout
from poseadapter.ranks import init_ranks
from poseadapter.rendering.proxy_selection import select_proxy
from poseadapter.sampling import ModelOptions, Settings, check_layout, load_pipeline, print_control_modes
from poseadapter.sampling.description import describe_model


def generate_dataset(
    job: GenerationJob, options: ModelOptions, settings: Settings, evaluator_options: EvaluatorOptions
) -> DatasetBuildStats | None:
    """Run `job` on all launched ranks. Return the statistics on the main rank, and None on the others."""
    if DISABLED in (evaluator_options.detector, evaluator_options.orientation):
        raise PoseAdapterError("A generated dataset needs both evaluators to verify its labels.")
    example_layouts = job.scenes.build_example_layouts()
    for layout in example_layouts:
        check_layout(layout, options, settings.negative_prompt)

    with init_ranks(options.device) as ranks:
        device = ranks.resolve_device(options.device)
        evaluators = load_required_evaluators(
            evaluator_options, example_layouts, job.scenes.toys, device, "`dataset generate`"
        )
        pipe = load_pipeline(replace(options, device=device))
        pipe.set_progress_bar_config(disable=True)
        settings = settings.with_defaults(pipe)
        if ranks.is_main:
            print_control_modes(pipe, ((layout, settings) for layout in example_layouts))
            captions_without_proxy = dict.fromkeys(
                item.caption
                for layout in example_layouts
                for item in layout.objects
                if item.angles and not select_proxy(item, job.scenes.toys, aspect=None)
            )
            if captions_without_proxy and pipe.pose_adapter is None and not pipe.controlnet_name:
                print(
                    f"Warning: no proxy, so most images may be dropped: {', '.join(captions_without_proxy):.300}",
                    file=sys.stderr,
                )
            if unsized_captions := job.scenes.list_unsized_captions():
                print(
                    f"Unknown size, so sampled alone and without a cuboid: {', '.join(unsized_captions):.300}",
                    file=sys.stderr,
                )

        def generate(layouts: Sequence[Layout], seeds: Sequence[int]) -> list[Image]:
            generators = [torch.Generator().manual_seed(seed) for seed in seeds]
            return pipe(layout=list(layouts), generator=generators, **settings.to_pipeline_arguments(pipe)).images

        return job.run(generate, describe_model(pipe, options, settings), evaluators, ranks)
