import json

import pytest

from tests.release.cases import FORMAT_1
from tests.spec.reading import SEEN

RELEASED = json.loads((FORMAT_1 / "readings.json").read_text(encoding="utf-8"))


@pytest.fixture(autouse=True)
def _reads_as_released(request):
    """A test's own expectations can be edited. What the release read from its models cannot."""
    SEEN.clear()
    yield
    for released in RELEASED.get(f"{request.path.name}::{request.node.name}", []):
        assert released in SEEN
