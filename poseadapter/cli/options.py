"""Options that several commands share. They map to the fields of the classes in `_OPTION_GROUPS`."""

import inspect
import pkgutil
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, Literal

import typer

Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="ID_OR_PATH",
        help="A stock model or a single-file checkpoint. Default: the adapter's, or the demo.",
    ),
]
BaseModel = Annotated[
    str | None,
    typer.Option("--base-model", metavar="ID_OR_DIR", help="Supplies a single file's config, text encoders and VAE."),
]
Adapter = Annotated[
    str | None, typer.Option("--adapter", metavar="ID_OR_DIR", help="A trained adapter or a training checkpoint.")
]
Lora = Annotated[str | None, typer.Option("--lora", metavar="ID_OR_PATH", help="A LoRA for the backbone.")]
Device = Annotated[
    str | None, typer.Option("--device", help="Such as cuda:1 or cpu. Default: CUDA, then MPS, then CPU.")
]
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"] | None,
    typer.Option("--dtype", help="Default: bfloat16 if supported, else float16 on a GPU (not Z-Image), else float32."),
]
Offload = Annotated[
    bool, typer.Option("--offload", help="Keep each model on the CPU until it runs, to save GPU memory.")
]
NoT5 = Annotated[bool, typer.Option("--no-t5", help="Do not load the T5 text encoder, which saves about 10 GB.")]
Fast = Annotated[bool, typer.Option("--fast", help="Approximate some steps, for about 2.5 times the speed.")]
Speedup = Annotated[
    float | None,
    typer.Option("--speedup", metavar="X", help="Fast mode, at about this many times the speed, such as 4."),
]

Seed = Annotated[int | None, typer.Option("--seed", min=0, max=2**63 - 1, help="The noise seed.")]
Steps = Annotated[int | None, typer.Option("--steps", min=1, max=1000, help="Denoising steps. Default: the model's.")]
GuidanceScale = Annotated[
    float | None, typer.Option("--guidance-scale", min=0, help="The CFG scale. Default: the model's.")
]
NegativePrompt = Annotated[
    str | None, typer.Option("--negative-prompt", help="The prompt of CFG's unconditional branch.")
]
AdapterScale = Annotated[
    float | None, typer.Option("--adapter-scale", help="The adapter's strength. Default: 1. 0 disables layout control.")
]
GuideStrength = Annotated[
    float | None,
    typer.Option(
        "--guide-strength", min=0, max=1, help="The fraction of steps that use the guide image. 0 disables it."
    ),
]
ControlNet = Annotated[
    str | None,
    typer.Option(
        "--controlnet", metavar="scenedesigner|DIR|none", help="Default: scenedesigner on SD3.5 Medium with no adapter."
    ),
]
ControlNetEnd = Annotated[
    float | None,
    typer.Option(
        "--controlnet-end", min=0, max=1, help="The fraction of steps that use the ControlNet. Default: 15/35."
    ),
]
Regions = Annotated[
    bool | None,
    typer.Option("--regions/--no-regions", help="Whether each object gets its own caption. Default: with no adapter."),
]
Guide = Annotated[
    str | None,
    typer.Option("--guide", metavar="IMAGE", help="A guide image: a reference on klein, and otherwise a start image."),
]
MaxSequenceLength = Annotated[
    int | None, typer.Option("--max-sequence-length", min=0, help="The text length in tokens. Default: the model's.")
]
AdapterClass = Annotated[
    str | None,
    typer.Option(
        "--adapter-class",
        metavar="MODULE.CLASS",
        help="Import this class to load an adapter that was trained with model._target_.",
    ),
]
Quantize = Annotated[
    Literal["nf4"] | None, typer.Option("--quantize", help="Quantise the transformer and the text encoders to 4 bits.")
]
Compile = Annotated[bool, typer.Option("--compile", help="Compile the transformer. Faster for many images.")]
Fp8 = Annotated[bool, typer.Option("--fp8", help="Compile, in float8. Needs the fp8 extra and a recent GPU.")]
Distilled = Annotated[
    bool | None, typer.Option("--distilled/--no-distilled", help="Whether the model is distilled, if it is unknown.")
]

Judge = Annotated[
    Literal["photo", "rendered"] | None,
    typer.Option("--judge", help="Which evaluators to use. Default: rendered for toys, and else photo."),
]
Detector = Annotated[str | None, typer.Option("--detector", metavar="ID|DIR|none", help="Default: Grounding DINO.")]
Threshold = Annotated[
    float | None,
    typer.Option("--threshold", min=0, max=1, help="The minimum detection score. Default: the detector's."),
]
Orientation = Annotated[
    str | None, typer.Option("--orientation", metavar="ID|PATH|none", help="Default: Orient Anything.")
]
BestOf = Annotated[
    int,
    typer.Option("--best-of", min=1, max=1000, help="Generate this many images, and keep the highest-scoring one."),
]

# For each parameter that `expand_options` replaces: the import path of its class, and the option of each field.
_OPTION_GROUPS: dict[str, tuple[str, dict[str, Any]]] = {
    "evaluators": (
        "poseadapter.evaluation.options:EvaluatorOptions",
        {"judge": Judge, "detector": Detector, "threshold": Threshold, "orientation": Orientation},
    ),
    "settings": (
        "poseadapter.sampling:Settings",
        {
            "seed": Seed,
            "steps": Steps,
            "guidance_scale": GuidanceScale,
            "negative_prompt": NegativePrompt,
            "adapter_scale": AdapterScale,
            "guide_strength": GuideStrength,
            "guide": Guide,
            "controlnet_end": ControlNetEnd,
            "regions": Regions,
            "max_sequence_length": MaxSequenceLength,
        },
    ),
    "options": (
        "poseadapter.sampling:ModelOptions",
        {
            "model": Model,
            "base_model": BaseModel,
            "adapter": Adapter,
            "adapter_class": AdapterClass,
            "lora": Lora,
            "controlnet": ControlNet,
            "quantize": Quantize,
            "device": Device,
            "dtype": Dtype,
            "offload": Offload,
            "no_t5": NoT5,
            "fast": Fast,
            "speedup": Speedup,
            "compile": Compile,
            "fp8": Fp8,
            "distilled": Distilled,
        },
    ),
}


def expand_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the `settings`, `options` and `evaluators` parameters of `command` with one CLI option per field."""
    # Placeholders for the classes in the annotations, so that evaluating the signature does not import them.
    classes = {class_path.partition(":")[2]: Any for class_path, _ in _OPTION_GROUPS.values()}
    command_parameters = inspect.signature(command, eval_str=True, locals=classes).parameters
    groups = {name: group for name, group in _OPTION_GROUPS.items() if name in command_parameters}
    parameters = [parameter for name, parameter in command_parameters.items() if name not in groups] + [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=False if option.__origin__ is bool else None,
            annotation=option,
        )
        for _, options in groups.values()
        for name, option in options.items()
    ]

    @wraps(command)
    def wrapper(**arguments: Any) -> None:
        for parameter, (class_path, options) in groups.items():
            arguments[parameter] = pkgutil.resolve_name(class_path)(**{name: arguments.pop(name) for name in options})
        command(**arguments)

    vars(wrapper)["__signature__"] = inspect.Signature(parameters)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
