"""The evaluation loop, which is resumable and sharded across ranks."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from itertools import count
from pathlib import Path

from tqdm import tqdm

from poseadapter.backbones.model_resolver import get_portable_name
from poseadapter.errors import PoseAdapterError
from poseadapter.evaluation.benchmark import JOURNAL_NAME, Benchmark, find_image_files
from poseadapter.evaluation.evaluators import Evaluators, load_evaluators, load_fid_scorer
from poseadapter.evaluation.human.results import ImageRatings
from poseadapter.evaluation.options import DISABLED, EvaluatorOptions
from poseadapter.evaluation.report import REPORT_NAME, build_report, read_report, write_report
from poseadapter.evaluation.scoring import Record, score_image
from poseadapter.evaluation.selection import require_evaluators
from poseadapter.evaluation.sources import REPORT_ONLY_KEYS, FileImageSource, GeneratedImageSource
from poseadapter.io.fingerprints import hash_file, hash_json
from poseadapter.io.images import open_image
from poseadapter.io.journal import append_records, read_records
from poseadapter.io.output_directory import lock_output_directory
from poseadapter.migrations.evaluations import create_images_migration, create_layouts_migration, upgrade_rating_results
from poseadapter.ranks import Ranks, init_ranks

FRAME_DESCRIPTIONS = {
    True: "square: each layout is centred in a square image, and nothing is stretched",
    False: "native: boxes are fractions of the whole image",
}


def run_evaluation(
    benchmark: Benchmark,
    source: FileImageSource | GeneratedImageSource,
    output_directory: Path,
    options: EvaluatorOptions = EvaluatorOptions(),  # noqa: B008
    *,
    device: str | None = None,
    reference: Path | None = None,
    ratings: Sequence[Path] = (),
) -> Record | None:
    """Score the images of `source` and write the report to `output_directory`. Only the main rank returns it.

    FID is computed against the images in `reference`, or by default against the benchmark's ground-truth images.
    """
    options = options.resolve_defaults(benchmark)
    references = _find_reference_images(benchmark, reference)
    if ratings and not all(file.is_file() for file in source.files):
        raise PoseAdapterError("--ratings needs the images that were rated. Evaluate first, rate them, then add it.")
    image_ratings = [ImageRatings.read(path, benchmark.cases, source.files) for path in ratings]
    evaluator_config = {
        key: get_portable_name(value) if isinstance(value, str) else value for key, value in asdict(options).items()
    }
    digests = {"digest": benchmark.digest, "labels_digest": benchmark.labels_digest}
    inputs = {
        "layouts": digests["labels_digest"],
        "square": source.square,
        "judges": evaluator_config,
        **source.describe_inputs(),
    }

    with init_ranks(device) as ranks, ExitStack() as locks:
        device = ranks.resolve_device(device)
        if ranks.is_main:
            migration = create_layouts_migration(digests["digest"])
            locks.enter_context(lock_output_directory(output_directory, "evaluation", inputs, migrate_inputs=migration))
        ranks.wait_for_everyone()
        evaluators = load_evaluators(options, benchmark, device)
        _check_previous_evaluators(output_directory, evaluators.unavailable)
        if isinstance(source, GeneratedImageSource):
            source.evaluators = evaluators
            if source.best_of > 1:
                require_evaluators(evaluators, options, "--best-of")
        description = source.load(device)
        if isinstance(source, GeneratedImageSource) and source.best_of > 1:
            description |= {"best_of": source.best_of, "chosen_by": "the same evaluators, which flatters the scores"}
        if ranks.is_main and isinstance(source, GeneratedImageSource):
            generation_inputs = {key: value for key, value in description.items() if key not in REPORT_ONLY_KEYS}
            locks.enter_context(
                lock_output_directory(
                    source.directory,
                    "evaluation pictures",
                    generation_inputs,
                    migrate_inputs=create_images_migration(source.pipe.components, source.read_adapter_config()),
                )
            )
        ranks.wait_for_everyone()
        records = _score_cases(benchmark, source, evaluators, output_directory, ranks)
        if not ranks.is_main:
            return None

        fid, inception = _measure_fid(source.files, references, options.inception, device, evaluators.unavailable)
        _check_previous_evaluators(output_directory, evaluators.unavailable)
        reference_source = f"in {reference.resolve().name}" if reference else "of the benchmark"
        metadata = {
            "benchmark": {"name": benchmark.name, **digests, "layouts": len(benchmark.cases)},
            "source": description,
            "judges": {"judge": options.judge, **evaluators.describe(), "inception": inception},
            "protocol": {
                "frame": FRAME_DESCRIPTIONS[source.square],
                "fid_reference": inception and f"the {len(references):,} images {reference_source}, as central squares",
            },
            "human": _merge_previous_ratings(image_ratings, output_directory, source.files),
        }
        report = build_report(records, metadata, evaluators.unavailable, fid)
        write_report(output_directory, report, source.files)
        return report


def _merge_previous_ratings(
    image_ratings: list[ImageRatings], output_directory: Path, files: Sequence[Path]
) -> list[Record]:
    """Add `image_ratings` to the results in the report in `output_directory`, replacing only those that they extend."""
    merged = read_report(output_directory)["human"] if (output_directory / REPORT_NAME).is_file() else []
    images_digest = hash_json([hash_file(file) for file in files]) if image_ratings or merged else None
    merged = [upgrade_rating_results(results, images_digest) for results in merged]
    for ratings in image_ratings:
        index = next((index for index, results in enumerate(merged) if ratings.supersedes(results)), len(merged))
        used_names = {results["ratings"] for results in merged[:index] + merged[index + 1 :]}
        names = (ratings.directory.resolve().name + f" ({number})" * (number > 1) for number in count(1))
        name = next(name for name in names if name not in used_names)
        merged[index : index + 1] = [ratings.summarise_answers() | {"ratings": name, "images": images_digest}]
    if any(results["images"] != images_digest for results in merged):
        raise PoseAdapterError(
            f"The report in {output_directory} has human ratings of images that have changed since. "
            f"The report is unchanged. Restore the images, or delete {REPORT_NAME} to continue without those ratings."
        )
    return merged


def _check_previous_evaluators(output_directory: Path, unavailable: dict[str, str]) -> None:
    """Raise if the existing report in `output_directory` used an evaluator that is now `unavailable`."""
    previous_evaluators = (
        read_report(output_directory)["judges"] if unavailable and (output_directory / REPORT_NAME).is_file() else {}
    )
    for role, reason in unavailable.items():
        if previous_evaluators.get(role):
            raise PoseAdapterError(
                f'The report in {output_directory} has metrics from "{previous_evaluators[role]}", '
                f"which this run would lose: {reason}. The report is unchanged. Fix that, or choose another --out."
            )


def _score_cases(
    benchmark: Benchmark,
    source: FileImageSource | GeneratedImageSource,
    evaluators: Evaluators,
    output_directory: Path,
    ranks: Ranks,
) -> list[Record]:
    """Return every case's record on the main rank. Scores are cached by case index, image hash and evaluators."""
    journal, evaluator_description = output_directory / JOURNAL_NAME, evaluators.describe()

    def compute_cache_key(index: int) -> str | None:
        file = source.files[index]
        return hash_json([index, hash_file(file), evaluator_description]) if file.is_file() else None

    cached_keys = {entry["key"] for entry in read_records(journal)}
    shard = ranks.get_shard(range(len(benchmark.cases)))
    pending_indices = [index for index in shard if compute_cache_key(index) not in cached_keys]
    progress_options = {
        "total": len(shard),
        "initial": len(shard) - len(pending_indices),
        "disable": None if ranks.is_main else True,
    }
    layouts = {index: benchmark.cases[index].fit_layout_to_frame(source.square) for index in pending_indices}
    image_paths = source.iter_image_paths(layouts)
    for index in tqdm(pending_indices, "Evaluating", unit="image", **progress_options):
        case = benchmark.cases[index]
        scores = score_image(open_image(next(image_paths)), layouts[index], evaluators)
        append_records(
            journal, [{"key": compute_cache_key(index), "record": {"name": case.name, "subset": case.subset, **scores}}]
        )
    if any(other != evaluator_description for other in ranks.gather([evaluator_description])):
        raise PoseAdapterError("An evaluator loaded on some ranks and not on others. Run the same command again.")
    if not ranks.is_main:
        return []
    records = {entry["key"]: entry["record"] for entry in read_records(journal)}
    return [records[compute_cache_key(index)] for index in range(len(benchmark.cases))]


def _find_reference_images(benchmark: Benchmark, directory: Path | None) -> list[Path]:
    if directory is None:
        images = [case.image for case in benchmark.cases if case.image and case.image.is_file()]
        return images if len(images) == len(benchmark.cases) else []
    images = list(find_image_files(directory).values())
    if len(images) < 2:
        raise PoseAdapterError(f"Expected at least 2 images in --reference {directory}, got {len(images)}.")
    return images


def _measure_fid(
    files: Sequence[Path], references: list[Path], model: str | None, device: str | None, unavailable: dict[str, str]
) -> tuple[float | None, str | None]:
    """Return the FID and the model name, or record the reason in `unavailable` and return (None, None)."""
    if model != DISABLED and (min(len(files), len(references)) < 2 or list(files) == references):
        unavailable["inception"] = "it needs two images or more, and a set of others to compare with (--reference)"
        return None, None
    scorer = load_fid_scorer(model, device, unavailable)
    return (scorer.compute_distance(files, references), scorer.name) if scorer else (None, None)
