"""Old entries of a coordinate check's cache, which have fewer layers. The first had one seed."""

from typing import Any


def upgrade(by_size: dict[int, dict[str, Any]]) -> dict[int, dict[str, Any]]:
    """Keeps only the layers that the old entries have, if there are any."""
    old = [own for own in by_size.values() if not any("entries" in row for row in own.values())]

    def seeded(row: dict[str, Any]) -> dict[str, Any]:
        if "sizes" in row:
            return row
        # It did not record whether a layer could move, so one that stood still is not blamed.
        return row | {"sizes": [row["size"]], "changes": [row["change"]], "fixed": True}

    return {
        size: {name: seeded(row) for name, row in own.items() if all(name in x for x in old)}
        for size, own in by_size.items()
    }
