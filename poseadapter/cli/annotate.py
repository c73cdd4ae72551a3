"""`poseadapter dataset annotate`."""

from dataclasses import fields
from typing import Annotated, Any

import typer

from poseadapter.cli.curate import DatasetArgument
from poseadapter.cli.options import Device
from poseadapter.cli.sources import DecisionsOption, OutOption, parse_comma_list, print_build_report
from poseadapter.errors import require_extra
lazy from poseadapter.data.annotation.annotator import AnnotationConfig
lazy from poseadapter.data.annotation.job import annotate_dataset
lazy from poseadapter.data.settings import CurationRules
lazy from poseadapter.ranks import init_ranks

app = typer.Typer()

_RULE_HELP = "As in `dataset curate`, with the same default."
RuleOption = Annotated[float | None, typer.Option(help=_RULE_HELP)]


def _create_model_option(description: str) -> Any:
    return typer.Option(metavar="ID_OR_PATH", help=f'{description} "none" skips the step.')


@app.command()
def annotate(
    dataset: DatasetArgument,
    out: OutOption,
    detector: Annotated[str | None, _create_model_option("Any transformers detector. Default: Grounding DINO.")] = None,
    orientation: Annotated[
        str | None, _create_model_option("An Orient Anything V1 checkpoint. Default: the large one.")
    ] = None,
    captioner: Annotated[
        str | None, _create_model_option("Any chat model that takes images. Default: Qwen3-VL 8B.")
    ] = None,
    categories: Annotated[str, typer.Option(metavar="A,B", help="Categories to detect in unlabelled photos.")] = "",
    threshold: Annotated[
        float | None, typer.Option(min=0, max=1, help="Minimum detection score. Default: depends on the detector.")
    ] = None,
    keep_unmatched: Annotated[
        bool,
        typer.Option("--keep-unmatched", help="Keep objects that the detector misses, with their provisional boxes."),
    ] = False,
    limit: Annotated[int | None, typer.Option(min=1, help="Annotate N images, and estimate the total time.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Images or crops in one forward pass.")] = 8,
    device: Device = None,
    decisions: DecisionsOption = None,
    min_confidence: RuleOption = None,
    min_area: RuleOption = None,
    max_objects: Annotated[int | None, typer.Option(min=1, help=_RULE_HELP)] = None,
    max_occlusion: RuleOption = None,
    max_truncation: RuleOption = None,
    min_fill: RuleOption = None,
    duplicate_iou: RuleOption = None,
    drop_unoriented: Annotated[bool, typer.Option("--drop-unoriented", help=_RULE_HELP)] = False,
) -> None:
    """Fill in missing and provisional boxes, angles and captions."""
    arguments = locals()
    require_extra("dataset", "scipy", "torchvision")
    model_names = {"detector": detector, "orientation": orientation, "captioner": captioner}
    models: dict[str, Any] = {
        field_name: None if name.lower() == "none" else name for field_name, name in model_names.items() if name
    }
    rules = CurationRules(
        **{rule.name: arguments[rule.name] for rule in fields(CurationRules) if arguments.get(rule.name) is not None}
    )
    config = AnnotationConfig(
        **models,
        categories=tuple(parse_comma_list(categories)),
        threshold=threshold,
        keep_unmatched=keep_unmatched,
        rules=rules,
    )
    with init_ranks(device) as ranks:
        stats = annotate_dataset(
            dataset, out, config, decisions=decisions, limit=limit, batch_size=batch_size, device=device, ranks=ranks
        )
    if stats:
        print_build_report(stats, out)
