import pytest

from poseadapter.errors import PoseAdapterError
from poseadapter.io.journal import append_records, read_records


def test_truncated_write_loses_only_the_last_record(tmp_path):
    path = tmp_path / "log.jsonl"
    assert read_records(path) == []
    append_records(path, [{"n": 1}, {"n": "é"}])
    content = path.read_bytes()
    for length in range(content.index(b"\n") + 1, len(content)):
        path.write_bytes(content[:length])
        expected = [{"n": 1}, {"n": "é"}] if length == len(content) - 1 else [{"n": 1}]
        assert read_records(path) == expected
        append_records(path, [{"n": 3}])
        assert read_records(path) == [*expected, {"n": 3}]


def test_corrupt_interior_record_raises_with_its_line_number(tmp_path):
    (tmp_path / "log.jsonl").write_text('{"n": 1}\n{"n"\n{"n": 3}\n')
    with pytest.raises(PoseAdapterError, match="line 2"):
        read_records(tmp_path / "log.jsonl")
