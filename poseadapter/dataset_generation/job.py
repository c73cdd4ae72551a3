"""The dataset generation job: resumable, batched and sharded across ranks."""

import json
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from PIL.Image import Image
from tqdm import tqdm

from poseadapter.data.building import DatasetBuildStats, build_dataset, read_row_edits
from poseadapter.data.identity import with_ids
from poseadapter.dataset_generation.balance import ClassBalance
from poseadapter.dataset_generation.scenes import SceneSampler
from poseadapter.dataset_generation.verification import verify_images
from poseadapter.errors import PoseAdapterError
from poseadapter.evaluation.evaluators import Evaluators
from poseadapter.io.fingerprints import hash_json
from poseadapter.io.images import encode_png
from poseadapter.io.journal import append_records, read_records
from poseadapter.io.output_directory import lock_output_directory, write_output
from poseadapter.layout import Layout
from poseadapter.ranks import Ranks

JOURNAL_DIRECTORY = ".attempts"
BALANCE_NAME = "balance.json"
MAX_INITIAL_REJECTIONS = 200  # Abort after this many rejected images if none has been accepted.

ImageGenerator = Callable[[Sequence[Layout], Sequence[int]], Sequence[Image]]  # from layouts and their seeds
AttemptRecords = dict[tuple[int, int], dict[str, Any]]  # by scene and attempt: its "row", or why it was "dropped"


@dataclass(frozen=True)
class GenerationJob:
    """Generates `scene_count` scenes, retrying each until an image passes verification, up to `max_attempts`.

    The rows of earlier runs are retained, even if they exceed `scene_count` or `max_attempts`.
    """

    scenes: SceneSampler
    scene_count: int
    output_directory: Path
    max_attempts: int = 3
    batch_size: int = 4

    def run(
        self, generate: ImageGenerator, model: Mapping[str, Any], evaluators: Evaluators, ranks: Ranks
    ) -> DatasetBuildStats | None:
        """Write the dataset, and return its statistics on the main rank. `model` fingerprints `generate`."""
        inputs = {**self.scenes.describe(), "model": model, "evaluators": evaluators.describe()}
        with ExitStack() as stack:
            if ranks.is_main:
                stack.enter_context(lock_output_directory(self.output_directory, "dataset generate", inputs))
            ranks.wait_for_everyone()
            attempt_records = self._read_journals()
            # This is also a barrier, so no rank appends while another reads.
            added_names = ranks.gather(list(read_row_edits(self.output_directory).added_rows) if ranks.is_main else [])
            self._generate_shard(generate, evaluators, attempt_records, set(added_names), ranks)
            ranks.wait_for_everyone()
        return self._write_dataset(self._read_journals(), inputs) if ranks.is_main else None

    def _read_journals(self) -> AttemptRecords:
        records = (
            record
            for path in sorted(self.output_directory.glob(f"{JOURNAL_DIRECTORY}/*.jsonl"))
            for record in read_records(path)
        )
        return {(record["scene"], record["attempt"]): record for record in records}

    def _list_scenes(self, attempt_records: AttemptRecords) -> list[int]:
        """Return the indices of the requested scenes, and of those that an earlier run finished."""
        finished = {
            index
            for (index, _), record in attempt_records.items()
            if "row" in record or self._find_next_attempt(index, attempt_records) is None
        }
        return sorted(finished.union(range(self.scene_count)))

    def _find_next_attempt(self, index: int, attempt_records: AttemptRecords) -> int | None:
        """Return the next attempt to generate for scene `index`, or None if the scene is finished."""
        records = _list_attempts(index, attempt_records)
        if records and "row" in records[-1]:
            return None if (self.output_directory / records[-1]["row"]["file_name"]).is_file() else len(records) - 1
        return len(records) if len(records) < self.max_attempts else None

    def _generate_shard(
        self,
        generate: ImageGenerator,
        evaluators: Evaluators,
        attempt_records: AttemptRecords,
        added_names: Collection[str],
        ranks: Ranks,
    ) -> None:
        shard = ranks.get_shard(self._list_scenes(attempt_records))
        pending = deque(
            (index, attempt)
            for index in shard
            if (attempt := self._find_next_attempt(index, attempt_records)) is not None
        )
        accepted_count, rejections = sum("row" in record for record in attempt_records.values()), Counter[str]()
        disable_progress = None if ranks.is_main else True
        with tqdm(
            desc="Generating", total=len(shard), initial=len(shard) - len(pending), disable=disable_progress
        ) as progress:
            while pending:
                batch = [pending.popleft() for _ in range(min(self.batch_size, len(pending)))]
                records = self._generate_batch(batch, generate, evaluators, added_names)
                append_records(self.output_directory / JOURNAL_DIRECTORY / f"{ranks.index}.jsonl", records)
                for (index, attempt), record in zip(batch, records, strict=True):
                    attempt_records[index, attempt] = record
                    accepted_count += "row" in record
                    rejections.update([record["dropped"]] if "dropped" in record else [])
                    if (next_attempt := self._find_next_attempt(index, attempt_records)) is None:
                        progress.update()
                    else:
                        pending.appendleft((index, next_attempt))
                progress.set_postfix(kept=accepted_count, dropped=rejections.total(), refresh=False)
                if not accepted_count and rejections.total() >= MAX_INITIAL_REJECTIONS:
                    ((reason, _),) = rejections.most_common(1)
                    raise PoseAdapterError(
                        f"The first {rejections.total()} images were all dropped, mostly for {reason}. "
                        "Try such a layout with `poseadapter sample`, and change the settings or lower --max-objects."
                    )

    def _generate_batch(
        self,
        batch: list[tuple[int, int]],
        generate: ImageGenerator,
        evaluators: Evaluators,
        added_names: Collection[str],
    ) -> list[dict[str, Any]]:
        layouts = [self.scenes.sample_layout(*key) for key in batch]
        seeds = [int(hash_json([self.scenes.seed, *key])[:12], 16) for key in batch]
        images = generate(layouts, seeds)
        results = verify_images(images, layouts, evaluators, self.scenes.list_categories())
        records = []
        for (index, attempt), seed, image, result in zip(batch, seeds, images, results, strict=True):
            record: dict[str, Any] = {"scene": index, "attempt": attempt}
            if isinstance(result, str):
                record["dropped"] = result
            else:
                name = self._write_image(index, encode_png(image), added_names)
                row = result.replace(
                    file_name=name, width=None, meta=result.meta | {"source": "generated", "seed": seed}
                )
                record["row"] = with_ids(row, self.output_directory / name).to_dict()
            records.append(record)
        return records

    def _write_image(self, index: int, content: bytes, added_names: Collection[str]) -> str:
        """Write the image of scene `index` under a name that no other file or manually added row has, and return it."""
        for number in count(1):
            name = f"images/{index:06d}{f'-{number}' if number > 1 else ''}.png"
            path = self.output_directory / name
            if name not in added_names and (not path.exists() or path.read_bytes() == content):
                break
        write_output(path, content)
        return name

    def _write_dataset(self, attempt_records: AttemptRecords, inputs: Mapping[str, Any]) -> DatasetBuildStats:
        stats, balance, rows = DatasetBuildStats(), ClassBalance(), []
        for index in self._list_scenes(attempt_records):
            records = _list_attempts(index, attempt_records)
            stats.counts.update(f"images dropped for {record['dropped']}" for record in records if "dropped" in record)
            if is_accepted := "row" in records[-1]:
                rows.append(Layout.parse(records[-1]["row"]))
                stats.counts["rows retained from a run with a higher --count"] += index >= self.scene_count
            else:
                stats.counts["scenes given up: every attempt was dropped"] += 1
            for item in rows[-1].objects if is_accepted else self.scenes.sample_objects(index):
                balance.add_object(item.category or item.caption, item.azimuth, is_accepted)
        stats.notes += [balance.format_table(), *balance.collect_warnings()]
        build_dataset(self.output_directory, "generate", inputs, lambda _: rows, stats)
        report = {"version": 1, "objects": balance.to_dict()}
        with lock_output_directory(self.output_directory, "dataset generate", inputs):
            write_output(self.output_directory / BALANCE_NAME, json.dumps(report, indent=1, ensure_ascii=False) + "\n")
        return stats


def _list_attempts(index: int, attempt_records: AttemptRecords) -> list[dict[str, Any]]:
    """Return the records of scene `index` in order, up to the first accepted attempt."""
    records: list[dict[str, Any]] = []
    while (index, len(records)) in attempt_records and not (records and "row" in records[-1]):
        records.append(attempt_records[index, len(records)])
    return records
