"""Read a dataset as the input of another."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from poseadapter.data.building import BROKEN_IMAGE, UNAPPLIED, DatasetBuildStats, track_progress
from poseadapter.data.dataset import get_metadata_path, iter_stored_rows
from poseadapter.data.decisions import DecisionStore
from poseadapter.data.decisions.store import SPLIT_KIND
from poseadapter.data.identity import with_ids
from poseadapter.data.image_files import check_canvas, check_image, copy_image
from poseadapter.data.splits import SPLIT_NAMES
from poseadapter.io.fingerprints import hash_file
from poseadapter.io.images import read_upright_size
from poseadapter.io.output_directory import read_job_record
from poseadapter.layout import Layout
from poseadapter.migrations.job_record import may_hold_original_images


class SourceDataset:
    """The rows and images of the dataset at `root`, as input for `output_directory`.

    Rows have the review decisions of both datasets applied, or those in the file `decisions`. Decisions are not among a
    job's recorded inputs, so a rerun applies the latest ones.
    """

    def __init__(
        self, root: Path, output_directory: Path, stats: DatasetBuildStats, decisions: Path | None = None
    ) -> None:
        self.root, self.stats, self.digest = root, stats, hash_file(get_metadata_path(root))
        output_directories = (
            [output_directory / split for split in SPLIT_NAMES]
            if read_job_record(output_directory).get("kind") == SPLIT_KIND
            else [output_directory]
        )
        self.decisions = DecisionStore.from_build_paths(output_directories, root, decisions)
        self._use_hard_links = not may_hold_original_images(root)

    def iter_rows(self, assign_ids: bool = True) -> Iterator[Layout]:
        """Yield the valid rows, with ids if `assign_ids`. Record invalid rows and unapplied decisions in `stats`."""

        def prepare_row(row: Layout) -> Layout:
            image_path = self.get_image_path(row)
            return self.decisions.apply_to_row(
                with_ids(row, image_path) if assign_ids else row, image_path, self.stats.problems[UNAPPLIED]
            )

        yield from track_progress(
            iter_stored_rows(self.root, self.stats.problems["rows skipped: bad"], prepare_row), "rows"
        )

    def get_image_path(self, row: Layout) -> Path:
        """Return the path of the image of `row`."""
        return self.root / str(row.file_name)

    def copy_row(self, row: Layout, output_directory: Path, file_name: str) -> Layout:
        """Copy the image of `row` to `output_directory / file_name`, and return the row with its paths updated."""
        copy_image(self.get_image_path(row), output_directory / file_name, link=self._use_hard_links)
        relocated = row.with_files_from(self.root).map_mesh_files(lambda mesh: mesh.make_relative(output_directory))
        return relocated.model_copy(update={"file_name": file_name})

    def copy_rows(self, rows: Iterable[Layout], output_directory: Path) -> Iterator[Layout]:
        """Copy each row's image to `output_directory` and yield the row, skipping unreadable images."""
        for row in rows:
            with self.stats.record_errors(BROKEN_IMAGE):
                yield self.copy_row(row, output_directory, str(row.file_name))

    def take_valid_rows(self, rows: Iterable[Layout], count: int | None) -> list[Layout]:
        """Return the first `count` rows whose images are valid, or all such rows if `count` is None."""
        valid_rows: list[Layout] = []
        for row in rows:
            if len(valid_rows) == count:
                break
            with self.stats.record_errors(BROKEN_IMAGE):
                check_image(self.get_image_path(row))
                check_canvas(row, self.get_image_path(row), read_upright_size(self.get_image_path(row)))
                valid_rows.append(row)
        return valid_rows
