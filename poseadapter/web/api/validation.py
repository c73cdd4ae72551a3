"""Validation of a request against the loaded pipeline, without running a model or waiting for the queue."""

import copy
from collections.abc import Iterator

from poseadapter.backbones.text_encoding import Prompts, select_text_encoders
from poseadapter.errors import PoseAdapterError
from poseadapter.io.images import open_image
from poseadapter.layout import Layout, LayoutError, Problem
from poseadapter.pipeline import PoseAdapterPipeline
from poseadapter.pipeline.config import SamplingConfig
from poseadapter.pipeline.instructions import get_photo_numbers
from poseadapter.sampling import Settings

MAX_IMAGE_SIDE = 2048


class RequestValidator:
    """Raises the input errors that a call of `pipe` would raise. One thread may use it while `pipe` generates."""

    def __init__(self, pipe: PoseAdapterPipeline) -> None:
        self._pipe = pipe
        # Each call of a tokenizer sets its padding and truncation, so two threads cannot share one.
        self._encoders = select_text_encoders(pipe)
        tokenizers = {name: value for name, value in pipe.components.items() if name.startswith("tokenizer")}
        vars(self._encoders).update(copy.deepcopy(tokenizers))

    def parse_request(self, layout: Layout, settings: Settings) -> SamplingConfig:
        """Return the config of a call with `layout` and `settings`. An object's error includes its index."""
        pipe = self._pipe
        if problems := list(self._iter_vocabulary_problems(layout, settings)):
            raise LayoutError("layout", problems)
        if max(size := pipe.get_output_size(layout)) > MAX_IMAGE_SIDE:
            raise PoseAdapterError(f"Expected at most {MAX_IMAGE_SIDE} pixels per side, got {size[0]} x {size[1]}.")
        try:
            config = pipe.parse_call(layout, **settings.to_pipeline_arguments(pipe))
        except PoseAdapterError:
            raise
        except ValueError as error:  # from the stock pipeline's `check_inputs`
            raise PoseAdapterError(str(error)) from None
        if problems := list(self._iter_photo_problems(layout, config)):
            raise LayoutError("layout", problems)
        self._check_text_lengths(layout, config)
        return config

    def _iter_vocabulary_problems(self, layout: Layout, settings: Settings) -> Iterator[Problem]:
        texts: list[tuple[int | None, str | None]] = [*enumerate(item.caption for item in layout.objects)]
        texts += [(None, text) for text in (layout.prompt, layout.background, settings.negative_prompt)]
        for index, text in texts:
            try:
                self._pipe.check_vocabulary([text or ""])
            except PoseAdapterError as error:
                yield Problem(str(error), index)

    def _iter_photo_problems(self, layout: Layout, config: SamplingConfig) -> Iterator[Problem]:
        for index in get_photo_numbers(config.control, layout):
            item = layout.objects[index]
            assert item.image is not None
            try:
                self._pipe.image_processor.check_image_input(open_image(item.image.file))
            except ValueError as error:
                yield Problem(f"image: {error}", index, item.caption)

    def _check_text_lengths(self, layout: Layout, config: SamplingConfig) -> None:
        """Raise if a text that `encode_conditioning` encodes exceeds the model's limit."""
        uses_background = config.control.regions and config.background_prompt is not None
        batches = [config.background_prompt if uses_background else config.prompt]
        if config.guidance.get_weight(1.0) != 1:
            batches.append(config.negative_prompt)
        texts = [text for batch in batches if isinstance(batch, Prompts) for text in batch.texts]
        if config.control.regions:
            texts += [item.caption for item in layout.objects]
        self._pipe.backbone.text.resolve_lengths(self._encoders, texts, config.text_options)
