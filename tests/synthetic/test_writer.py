from poseadapter.data.dataset import read_dataset, write_rows
from poseadapter.data.synthetic import write_dataset


def test_rerun_preserves_edited_rows(tmp_path):
    out = write_dataset(tmp_path / "toys", 2)
    edited = [row.replace(prompt="mine") for row in read_dataset(out).rows]
    write_rows(out, edited)
    assert read_dataset(write_dataset(out, 2)).rows == edited
