"""The variants of the small-scale reproduction of Table 5, and the summary of their scores."""

from dataclasses import dataclass

from poseadapter.evaluation.comparison import build_comparison_tables
from poseadapter.evaluation.metrics import METRICS
from poseadapter.evaluation.scoring import Record
from poseadapter.evaluation.tables import build_metric_cell


@dataclass(frozen=True)
class Variant:
    """One adapter variant: its directory `name`, its two Hydra presets and its fraction of the training steps."""

    name: str
    title: str
    experiment: str = "paper"
    model: str = "paper"
    budget_fraction: float = 1.0


FULL_METHOD = Variant("paper", "Full method")
ABLATIONS = (
    Variant("no_box_loss", "No box mask loss", "no_box_loss"),
    Variant("no_t_shift", "No t-sampling shift", "no_t_shift"),
    Variant("no_box_loss_no_t_shift", "Neither strategy", "no_box_loss_no_t_shift"),
    Variant("global_only", "Global stream only", "global_only"),
    Variant("local_only", "Local stream only", "local_only"),
)
PART_TOKENS = Variant("parts", "Part tokens", model="parts")
PART_TOKENS_HALF_BUDGET = Variant("parts_half", "Part tokens, half the samples", model="parts", budget_fraction=0.5)
POSE_FIELD = Variant("field", "Pose field", model="field")
VARIANTS = (FULL_METHOD, POSE_FIELD, PART_TOKENS_HALF_BUDGET, PART_TOKENS, *ABLATIONS)
BACKBONE_ONLY_TITLE = "Backbone alone"

_COLUMNS = ("miou", "acc_ls", "acc_22_5", "leakage")


def format_findings(comparison: Record) -> str:
    """Format `comparison` as Markdown: score tables, agreement with the paper, and gains of the extensions."""
    subsets = [subset for subset in ("overall", "single", "multi") if subset in comparison["scores"][FULL_METHOD.title]]
    tables = [table for subset in subsets for table in build_comparison_tables(comparison, subset, _COLUMNS)]
    differences = {title: summaries["overall"] for title, summaries in comparison["differences"].items()}

    def format_difference(variant: Variant, name: str) -> str:
        return f"{METRICS[name].title} {build_metric_cell(differences[variant.title], name, signed=True)}"

    def format_verdict(variant: Variant, name: str) -> str:
        low, high = differences[variant.title]["intervals"].get(name, (0, 0))
        return "agrees" if high < 0 else "disagrees" if low > 0 else "within chance"

    metric_names = ("miou", "acc_22_5")

    def format_differences(variant: Variant) -> str:
        return ", ".join(format_difference(variant, name) for name in metric_names)

    lines = []
    for variant in ABLATIONS:
        results = (f"{format_difference(variant, name)}, {format_verdict(variant, name)}" for name in metric_names)
        lines.append(f"- {variant.title}: {'; '.join(results)}.")
    title = PART_TOKENS_HALF_BUDGET.title
    # Require a positive score: a tie at 0 only means that neither model has learnt anything.
    matches_full_method = all(
        differences[title][name] >= 0 < comparison["scores"][title]["overall"][name] for name in metric_names
    )
    sections = [f"## {table.title}\n\n{table}" for table in tables] + [
        "## Against the paper\n\nIn the paper, every ablation is below the full method in position and orientation.",
        "\n".join(lines),
        f"Part tokens {'reach' if matches_full_method else 'do not reach'} the full method's mIoU and Acc22.5 "
        f"in half the samples: {format_differences(PART_TOKENS_HALF_BUDGET)}.",
        f"The pose field differs from the full method by {format_differences(POSE_FIELD)}.",
    ]
    return "\n\n".join(sections) + "\n"
