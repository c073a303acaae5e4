import pytest

from ppfkit import read_events


@pytest.fixture
def read_content(tmp_path):
    """Return a function that writes text or bytes to a file, and reads events from it."""

    def write_and_read(content, filename="events.csv", **options):
        path = tmp_path / filename
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_events(path, **options)

    return write_and_read
