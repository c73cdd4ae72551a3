import openpyxl
import pytest

from poseadapter.data.dataset import read_dataset
from poseadapter.data.sources.images import read_images

CORNERS = "x_min", "y_min", "x_max", "y_max"
TABLE = "file_name,category,azimuth,polar,x_min,y_min,x_max,y_max\na.jpg,café chair,12.5,-5,6,4,30,40\nb.jpg,owl,left\n"


def convert_with_table(image_directory, table):
    path = image_directory.parent / "labels.csv"
    path.write_bytes(table if isinstance(table, bytes) else table.encode())
    stats = read_images(image_directory, image_directory.parent / "out", path)
    return stats, read_dataset(image_directory.parent / "out").rows


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace(",", "\t").encode("utf-16"),
        TABLE.replace(",", ";").replace("12.5", "12,5"),
        "My photos,,\n\n" + TABLE.replace("file_name,category,azimuth", "File Name, Name, Azimuth (°)") + ",,,\n",
        TABLE.replace("a.jpg", "A.JPG").replace("b.jpg", "trip\\b").replace("6,4,30,40", "0.1,0.1,0.5,1"),
        TABLE.replace("6,4,30,40", "0.1,0.1,0.5,1.0000000000000002"),
        TABLE.replace("6,4,30,40", "0.1,0.1,0.5,1.01"),
        TABLE.replace("6,4,30,40", "6,4,30,40.5"),
        TABLE.replace("6,4,30,40", "10%,10 %,50%,100%"),
        TABLE.replace("6,4,30,40", "6px,4px,30 px,40px"),
        *(
            TABLE.replace("x_min,y_min,x_max,y_max", ",".join(title.format(corner) for corner in CORNERS)).replace(
                "6,4,30,40", box
            )
            for title, box in [
                ("{} (%)", "10,10,50,100"),
                ("{} %", "10,10,50,100"),
                ("{}_pct", "10,10,50,100"),
                ("{} [0-1000]", "100,100,500,1000"),
                ("{} (0-1)", "0.1,0.1,0.5,1"),
                ("{} (in pixels)", "6,4,30,40"),
                ("{} (optional)", "6,4,30,40"),
            ]
        ),
        TABLE.replace("azimuth,polar", "azimuth (rad),polar_radians").replace("12.5,-5", "0.218166,-0.087266"),
        TABLE.replace("azimuth,polar", "azimuth (0-360),Polar in degrees"),
        TABLE.replace("café chair", '"café\nchair"'),
    ],
)
def test_table_variants_parse_to_same_objects(image_directory, table):
    _, rows = convert_with_table(image_directory, table)
    assert [(item.caption, item.box, item.angles) for row in rows for item in row.objects] == [
        ("a café chair", (0.1, 0.1, 0.5, 1), (12.5, -5, 0)),
        ("an owl", None, (90, 0, 0)),
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.replace("left", "sideways"), "line 3: azimuth: 'sideways' is not a direction"),
        (TABLE.replace("6,4,30,40", "6,4,90,40"), "line 2: .*exceeds the 60 x 40 canvas"),
        (TABLE.replace("6,4,30,40", "6,4,,"), "line 2 has an incomplete box"),
        (TABLE.replace("6,4,30,40", '6,4,"1,030",40'), "thousands or a decimal"),
        (TABLE.replace("12.5", "12,5"), "line 2 has more cells"),
        (TABLE.replace("6,4,30,40", "0.1,0.1,0.5,1.2"), "line 2: 1.2 is too large for a fraction"),
        (TABLE.replace("x_min", "x_min (mm)"), "the unit of .x_min .mm.. is not supported"),
        (TABLE.replace("x_min", "x_min (px)").replace(",40", ",40%"), "line 2 mixes percent and pixels"),
        (TABLE.replace("café", '"café'), "line 2 opens a quote"),
        (TABLE.replace("café", '"café').replace("owl", 'owl 5"'), "line 2 opens a quote"),
        (TABLE.replace("café", '"café').replace("owl", '"owl"'), "line 2 opens a quote"),
        (TABLE.replace("owl", '"owl').rstrip(), "line 3 opens a quote"),
        pytest.param(TABLE.replace("café", '"café') + "b.jpg,owl\n" * 20_000, "line 2 opens a quote", id="long"),
        (TABLE.replace("owl", ""), "line 3 has no category or caption"),
        (TABLE.partition("\n")[2], "no header line"),
        (TABLE.encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_invalid_table_is_rejected_before_writing(image_directory, table, message):
    with pytest.raises(ValueError, match=message):
        convert_with_table(image_directory, table)
    assert not (image_directory.parent / "out").exists()


def test_unknown_images_and_columns_are_reported_and_empty_angle_is_unset(image_directory):
    stats, rows = convert_with_table(image_directory, "file,name,azimuth,azimut\na.jpg,ball,,7\nc.jpg,cat,0,\n")
    assert (
        "line 3: no image is named c.jpg" in stats.format_summary() and "labels.csv: azimut" in stats.format_summary()
    )
    assert rows[0].objects[0].angles is None


def test_ambiguous_file_name_is_rejected(image_directory, save_gps_image):
    save_gps_image(image_directory / "home" / "b.jpg")
    with pytest.raises(ValueError, match=r"could be any of home/b\.jpg, trip/b\.jpg"):
        convert_with_table(image_directory, TABLE)


def test_objects_are_limited_to_largest_64(image_directory):
    lines = [f"a.jpg,ant,0,0,{width / 100},0.5" for width in range(1, 66)]
    stats, rows = convert_with_table(image_directory, "\n".join([",".join(["file", "name", *CORNERS]), *lines]))
    assert sorted(item.box[2] for item in rows[0].objects) == [width / 100 for width in range(2, 66)]
    assert stats.count_by_reason() == {"objects dropped: over 64 in one image": 1}


def test_excel_workbook_is_read_as_displayed(image_directory, tmp_path):
    workbook, path = openpyxl.Workbook(), tmp_path / "labels.xlsx"
    workbook.active.append(["Notes come first"])
    sheet = workbook.create_sheet("Labels")
    sheet.append(["file_name", "category", "azimuth", *(f"{corner} (%)" for corner in CORNERS)])
    sheet.append(["a.jpg", "chair", 12.5, 0.1, 0.1, 0.5, 1])
    sheet.append([None, "owl", 0, 5.125, 10, 50, 100])
    sheet.merge_cells("A2:A3")
    for cell in sheet[2][3:]:
        cell.number_format = "0%"
    workbook.save(path)
    read_images(image_directory, tmp_path / "out", path)
    actual = [(item.category, item.azimuth, item.box) for item in read_dataset(tmp_path / "out").rows[0].objects]
    assert actual == [("chair", 12.5, (0.1, 0.1, 0.5, 1)), ("owl", 0, (0.05125, 0.1, 0.5, 1))]

    sheet["C3"] = "=C2*2"
    workbook.save(path)
    with pytest.raises(ValueError, match="sheet Labels, row 3 has a formula with no result in C3"):
        read_images(image_directory, tmp_path / "other", path)
    workbook.copy_worksheet(sheet)
    workbook.save(path)
    with pytest.raises(ValueError, match="each start a table"):
        read_images(image_directory, tmp_path / "other", path)


@pytest.mark.parametrize(("name", "message"), [("a.xls", "Save it as .xlsx"), ("a.xlsx", "as an Excel workbook")])
def test_unreadable_spreadsheet_is_reported(image_directory, tmp_path, name, message):
    (tmp_path / name).write_bytes(b"\xd0\xcf\x11\xe0")
    with pytest.raises(ValueError, match=message):
        read_images(image_directory, tmp_path / "out", tmp_path / name)
