"""Job records and reports of evaluations that earlier releases wrote.

Formats 1 and 2 hashed the layouts together with their `meta` fields.
"""

from collections.abc import Mapping
from typing import Any

from poseadapter.io.output_directory import InputMigration
from poseadapter.migrations import format1
from poseadapter.migrations.job_record import create_format1_migration


def create_layouts_migration(digest_with_meta: str) -> InputMigration:
    """Return a `migrate_inputs` callback that accepts an evaluation whose record has `digest_with_meta`."""

    def migrate_inputs(stored_record: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"layouts": digest_with_meta} if stored_record["inputs"].get("layouts") == digest_with_meta else {}

    return migrate_inputs


def create_images_migration(components: dict[str, Any], adapter_config: dict[str, Any]) -> InputMigration:
    """Return the `migrate_inputs` callback of generated images. Format 1 hashed both arguments into `weights`."""
    return create_format1_migration(
        lambda: {"weights": format1.hash_pipeline(components, adapter_config), "adapter_config": None}
    )


def upgrade_rating_results(results: Mapping[str, Any], images_digest: str | None) -> dict[str, Any]:
    """Return an entry of a report's `human` list in the current format. Format 1 named neither ratings nor images."""
    return {"ratings": None, "images": images_digest, **results}


def have_same_layouts(benchmark: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Compare the `benchmark` entries of two reports. An earlier report has only the digest that includes `meta`."""
    key = "labels_digest" if "labels_digest" in benchmark and "labels_digest" in other else "digest"
    return benchmark[key] == other[key]
