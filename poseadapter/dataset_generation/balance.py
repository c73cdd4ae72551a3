"""Counts of requested and accepted objects per category and direction, to detect under-represented views."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from poseadapter.layout.geometry import DIRECTIONS, get_direction_name

NO_DIRECTION = "no front"
MIN_SAMPLE_COUNT = 10  # With fewer objects, a low acceptance rate may be noise.
MAX_ROWS = 30


@dataclass
class ClassBalance:
    """Counts of objects, by (category, direction)."""

    requested: Counter[tuple[str, str]] = field(default_factory=Counter)
    accepted: Counter[tuple[str, str]] = field(default_factory=Counter)

    def add_object(self, category: str, azimuth: float | None, is_accepted: bool) -> None:
        """Count one requested object, and count it as accepted if `is_accepted`."""
        key = category, NO_DIRECTION if azimuth is None else get_direction_name(azimuth)
        self.requested[key] += 1
        self.accepted[key] += is_accepted

    def to_dict(self) -> dict[str, Any]:
        """Serialize the counts by category and direction."""
        return {
            category: {
                name: {"asked": self.requested[category, name], "kept": self.accepted[category, name]}
                for name in self._list_directions()
            }
            for category in self._list_categories()
        }

    def format_table(self) -> str:
        """Format accepted/requested counts as a table, with one row per category and a total row."""
        rows = [["objects kept", *self._list_directions()]]
        for category in [*self._list_categories()[:MAX_ROWS], None]:
            cells = ["{}/{}".format(*self._sum_counts(category, name)) for name in self._list_directions()]
            rows.append([(category or "all")[:30], *cells])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]) for row in rows
        )

    def collect_warnings(self) -> list[str]:
        """Return a warning per category or direction whose acceptance rate is below half of the best rate."""
        categories, lines = self._list_categories(), []
        groups = [
            {f'"{category}"': self._sum_counts(category, None) for category in categories},
            {f"{name} views": self._sum_counts(None, name) for name in DIRECTIONS},
            *(
                {f'{name} views of "{category_name}"': self._sum_counts(category_name, name) for name in DIRECTIONS}
                for category_name in categories
            ),
        ]
        for group in groups:
            eligible = {name: counts for name, counts in group.items() if counts[1] >= MIN_SAMPLE_COUNT}
            best_rate = max(
                (accepted_count / requested_count for accepted_count, requested_count in eligible.values()), default=0
            )
            lines += [
                f"Warning: the dataset has too few {name}: {accepted_count:,} accepted of {requested_count:,}. "
                "Increase --attempts."
                for name, (accepted_count, requested_count) in eligible.items()
                if accepted_count / requested_count < best_rate / 2
            ]
        return lines[:MAX_ROWS]

    def _list_categories(self) -> list[str]:
        return sorted({category for category, _ in self.requested})

    def _list_directions(self) -> list[str]:
        return [*DIRECTIONS, *{NO_DIRECTION} & {name for _, name in self.requested}]

    def _sum_counts(self, category: str | None, direction: str | None) -> tuple[int, int]:
        names = [direction] if direction else [*DIRECTIONS, NO_DIRECTION]
        keys = [
            (category_name, name)
            for category_name in ([category] if category else self._list_categories())
            for name in names
        ]
        return sum(self.accepted[key] for key in keys), sum(self.requested[key] for key in keys)
