"""Job records and checkpoint states of training runs that earlier releases wrote."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from poseadapter.io.output_directory import InputMigration
from poseadapter.migrations import format1
from poseadapter.migrations.job_record import create_format1_migration


def create_run_migration(initial_weights: Path | None) -> InputMigration:
    """Return the `migrate_inputs` callback of a run. Format 1 hashed `initial_weights` in another way."""
    return create_format1_migration(lambda: {"init_from": format1.hash_initial_weights(initial_weights)})


def upgrade_state(state: dict[str, Any], frozen_modules: Sequence[Any], backbone_fingerprint: str) -> dict[str, Any]:
    """Return `state`, the content of training_state.json, in the current format.

    Missing code records become empty. A format 1 digest of `frozen_modules` becomes their `backbone_fingerprint`.
    """
    state = {"code": {"source": None}, "user_code": {}} | state
    if state["backbone"] != backbone_fingerprint and state["backbone"] == format1.hash_frozen_modules(*frozen_modules):
        state["backbone"] = backbone_fingerprint
    return state
