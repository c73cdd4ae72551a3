"""Matching of benchmark cases to the image files that `sample` or another system wrote."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from poseadapter.evaluation.benchmark import Case, find_image_files, normalize_name, raise_on_errors, strip_suffix
from poseadapter.io.images import has_png_record
from poseadapter.layout import Layout

_SEED_SUFFIX_PATTERN = re.compile(r"_seed\d+(-\d+)?$")  # `sample` appends -N on a name collision
# For each layout source, the patterns that extract the case id from a layout name and from an image name. MIGC writes
# PROMPT_SEED_ID.png, with an annotated copy as anno_..., and its scorer takes any name that ends in the id.
_CASE_ID_PATTERNS = {
    "coco-mig": (re.compile(r"mig_(?:[a-z]+_)?(\d+)"), re.compile(r"(?!anno_).*_(\d+)")),
    "oribench": (re.compile(r".*_(\d+)"), re.compile(r"prompt_(\d+)")),
}


def match_images(cases: Sequence[Case], directory: str | Path) -> list[Path]:
    """Return each case's image in `directory`, in any format, matched by relative path or by unambiguous stem.

    COCO-MIG and ORIBENCH cases also match the file names that MIGC and ORIGEN write.
    """
    by_path, by_stem, by_id = defaultdict(list), defaultdict(list), defaultdict(list)
    for name, file in find_image_files(directory).items():
        by_path[normalize_name(strip_suffix(name))].append(file)
        for stem in {file.stem, _SEED_SUFFIX_PATTERN.sub("", file.stem)}:
            by_stem[normalize_name(stem)].append(file)
        for source, (_, pattern) in _CASE_ID_PATTERNS.items():
            if match := pattern.fullmatch(file.stem):
                by_id[source, int(match[1])].append(file)
    stems, case_ids = (
        [normalize_name(PurePosixPath(case.name).name) for case in cases],
        [_parse_case_id(case) for case in cases],
    )
    stem_counts, id_counts = Counter(stems), Counter(case_ids)
    images, errors = [], []
    for case, stem, case_id in zip(cases, stems, case_ids, strict=True):
        files = by_path[normalize_name(case.name)] or (by_stem[stem] if stem_counts[stem] == 1 else [])
        if case_id and not files:  # an id shared by two cases is disambiguated by the prompt
            files = [file for file in by_id[case_id] if id_counts[case_id] == 1 or _read_prompt(file)]
        other_edition_files = [file for file in files if _is_from_other_edition(case, file)]
        images += (matching_files := [file for file in files if file not in other_edition_files])
        if len(matching_files) > 1:
            errors.append(f"{case.name}: {' and '.join(map(str, matching_files))} both match")
        elif other_edition_files and not matching_files:
            errors.append(f"{case.name}: {other_edition_files[0]} is of another prompt, so of COCO-MIG's other edition")
        elif not matching_files:
            errors.append(f"{case.name}: missing")
    raise_on_errors(f"{directory} must contain one image for each layout, with the same name", errors)
    return images


def _parse_case_id(case: Case) -> tuple[str, int] | None:
    source = str(case.layout.meta.get("source"))
    match = source in _CASE_ID_PATTERNS and _CASE_ID_PATTERNS[source][0].fullmatch(PurePosixPath(case.name).name)
    return (source, int(match[1])) if match else None


def _read_prompt(file: Path) -> str | None:
    """Return the prompt from a MIGC file name or from PoseAdapter's PNG metadata, or None."""
    if match := re.fullmatch(r"(.+ .+)_\d+_\d+", file.stem):
        return match[1]
    return Layout.load(file).full_prompt if file.suffix.lower() == ".png" and has_png_record(file) else None


def _is_from_other_edition(case: Case, file: Path) -> bool:
    prompt = _read_prompt(file) if case.layout.meta.get("source") == "coco-mig" else None
    return prompt is not None and prompt.split() != case.layout.full_prompt.split()
