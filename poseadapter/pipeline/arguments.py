"""Binding the arguments of a call to the stock pipeline's parameters, and validating them against the pipeline."""

import inspect
from collections.abc import Sequence
from typing import Any

from poseadapter.backbones.text_encoding import TextOptions
from poseadapter.errors import PoseAdapterError
from poseadapter.pipeline.config import (
    CallArguments,
    SamplingConfig,
    broadcast_prompts,
    ensure_list,
    iter_prompts,
    parse_layouts,
    parse_sampling_config,
)
from poseadapter.pipeline.defaults import DefaultsMixin


class ArgumentsMixin(DefaultsMixin):
    """The methods of `PoseAdapterPipeline` that turn the arguments of `__call__` into a `SamplingConfig`."""

    def _bind_stock_arguments(self, args: Sequence[Any], kwargs: CallArguments, has_layout: bool) -> CallArguments:
        """Bind `args` and `kwargs` to the stock pipeline's parameters, and fill in defaults. None means the default."""
        # A layout call accepts a negative prompt even if the stock pipeline accepts only its embeddings.
        negative = {"negative_prompt": kwargs.pop("negative_prompt")} if "negative_prompt" in kwargs else {}
        signature = inspect.signature(self.backbone.pipeline_class.__call__)
        bound = signature.bind(self, *args, **kwargs).arguments
        explicit = {name: value for name, value in bound.items() if value is not None}
        if has_layout and not {"num_inference_steps", "guidance_scale"} <= explicit.keys():
            self.check_defaults_known()
        values = (self.defaults if has_layout else self._get_backbone_defaults()) | explicit
        parameters = list(signature.parameters.values())[1:]
        arguments = {item.name: values.get(item.name, item.default) for item in parameters} | negative
        length = arguments["max_sequence_length"]
        can_extend = "max_sequence_length" not in explicit and self.backbone.recipe.can_extend_text(length)
        if has_layout:
            return arguments | {"can_extend_text": can_extend}
        texts, options = list(iter_prompts(arguments)), TextOptions(length, can_extend=can_extend)
        return arguments | {"max_sequence_length": self.backbone.text.resolve_batch_length(self, texts, options)}

    def _parse_config(self, arguments: CallArguments) -> SamplingConfig:
        """Validate the `arguments` of a layout call against this pipeline, and parse them."""
        has_guide_image = arguments["guide_image"] is not None
        control = self.resolve_control(
            arguments["adapter_scale"], arguments["guide_strength"], arguments["regions"], has_guide_image
        )
        if arguments["controlnet_end"] is None:
            arguments = arguments | {"controlnet_end": self.defaults.get("controlnet_end", 1.0)}
        return parse_sampling_config(
            self.backbone,
            self._complete_arguments(arguments),
            control=control,
            token_size=self.backbone.get_token_size(self),
            device=self._execution_device,
            is_distilled=bool(self.config.is_distilled),
            speedup=self.speedup,
            compile_options=self.compile_options,
        )

    def _complete_arguments(self, arguments: CallArguments) -> CallArguments:
        """Parse the layouts of `arguments`, add their size, and validate the rest as the stock pipeline does."""
        prompts = ensure_list(arguments["prompt"]) if arguments["prompt_embeds"] is None else arguments["prompt_embeds"]
        layouts = parse_layouts(arguments["layout"], len(prompts))
        sizes = {self.get_output_size(item, arguments["width"], arguments["height"]) for item in layouts}
        if len(sizes) > 1:
            raise PoseAdapterError(
                f"Expected layouts of one size, got several sizes: {sorted(sizes)}. Pass width and height, or generate "
                "them separately."
            )
        width, height = sizes.pop()
        arguments = broadcast_prompts(arguments, len(layouts)) | {"layout": layouts, "width": width, "height": height}
        if hasattr(callback := arguments["callback_on_step_end"], "tensor_inputs"):
            arguments["callback_on_step_end_tensor_inputs"] = callback.tensor_inputs
        inputs = dict(arguments)
        if inputs["prompt"] is None and inputs["prompt_embeds"] is None:
            inputs["prompt"] = [item.full_prompt for item in layouts]
        self.check_vocabulary(iter_prompts(inputs))
        if hasattr(self, "check_inputs"):
            self.check_inputs(**{name: inputs[name] for name in inspect.signature(self.check_inputs).parameters})
        return arguments
