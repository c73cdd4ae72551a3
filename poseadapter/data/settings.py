"""Configuration of the dataset commands. `--help` shows the defaults, so this module has no slow imports."""

from dataclasses import asdict, dataclass

from poseadapter.errors import PoseAdapterError

BENCHMARK_SIZES = {"single-front": 285, "single-back": 170, "multi": 250}


@dataclass(frozen=True)
class CurationRules:
    """Curation thresholds. `min_area` is a fraction of the image; occlusion and truncation are of the object."""

    min_confidence: float = 0.5
    min_area: float = 0.01
    max_objects: int = 10
    max_occlusion: float = 0.5
    max_truncation: float = 0.5
    min_fill: float = 0.15
    duplicate_iou: float = 0.9
    drop_unoriented: bool = False

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if name != "max_objects" and not 0 <= value <= 1:
                raise PoseAdapterError(f"Expected 0 <= --{name.replace('_', '-')} <= 1, got {value}.")


@dataclass(frozen=True)
class CalibrationConfig:
    """Calibration settings. Empty `categories` means all. Categories in `per_clip` get a front for each object."""

    categories: tuple[str, ...] = ()
    per_clip: tuple[str, ...] = ("cup",)
    samples: int = 200
    min_agreement: float = 0.6
    seed: int = 0
