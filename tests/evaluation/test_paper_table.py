"""`compare` in the layout of the paper's Table 2, as Markdown, LaTeX and CSV."""

import csv
import io
import json
import shutil
import subprocess

import pytest

from poseadapter import compare
from poseadapter.evaluation.report import build_report
from poseadapter.evaluation.results import Report
from poseadapter.evaluation.table_formats import escape_latex

SPECIAL_NAMES = ["lr_1e-4 50% R&D", r"[#1] $x^2$ {~} \input <a|b>", '*"q" `c` --fast', '=SUM(A1), "x"']
IOUS = {"single-front": [0.9, 0.7], "single-back": [0.5, 0.7], "multi": [0.2, 0.4]}


def create_report(ious=IOUS):
    metadata = {"benchmark": {"name": "toys", "digest": ""}, "source": {}, "human": [], "protocol": {}}
    images = [
        {"subset": subset, "objects": [{"caption": "", "box": None, "angles": None, "iou": iou, "in_box": iou > 0.6}]}
        for subset, values in ious.items()
        for iou in values
    ]
    return Report(build_report(images, metadata | {"judges": {"judge": "rendered"}}, {}, None))


@pytest.fixture(scope="module")
def comparison():
    return compare(dict.fromkeys(SPECIAL_NAMES, create_report()), published=True, caption="Runs_1 & 2, at 100%")


def read_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_each_subset_has_its_columns_and_intervals():
    row = read_csv(compare({"a": create_report(), "b": create_report()}).to_csv())[0]
    values = {
        name: float(value) for name, value in row.items() if name != "Method" and not name.endswith(("low", "high"))
    }
    assert list(values.items()) == [
        ("Single-Front Acc_ls", 100),
        ("Single-Front mIoU", 80),
        ("Single-Back Acc_ls", 50),
        ("Single-Back mIoU", 60),
        ("Multi Acc_ls", 0),
        ("Multi mIoU", 30),
    ]
    assert (float(row["Multi mIoU low"]), float(row["Multi mIoU high"])) == (20, 40)


def test_single_objects_without_a_view_are_not_omitted():
    row = read_csv(compare([create_report({None: [0.2], "single-front": [0.6]})], published=True).to_csv())[0]
    assert (float(row["Single mIoU"]), float(row["Single-Front mIoU"])) == (40, 60)


def test_published_rows_equal_the_paper(comparison, shared):
    lines = (shared / "paper.txt").read_text().partition("Table 2. Quantitative")[2].splitlines()[4:7]
    rows = comparison.table.rows[-3:]
    assert [[cell.text for cell in row[1:]] for row in rows] == [line.split("\t")[1:] for line in lines]
    assert [row[0].text.split()[0] for row in rows] == [line.split()[0] for line in lines]


@pytest.mark.parametrize("output_format", ["markdown", "latex", "csv"])
def test_command_prints_each_format_and_marks_published_rows(cli, tmp_path, output_format):
    (tmp_path / "report.json").write_text(json.dumps(create_report().data))
    printed = cli("compare", tmp_path, "--published", "--format", output_format).stdout
    assert printed == getattr(compare([tmp_path], published=True), f"to_{output_format}")()
    assert printed.count("(published, on another benchmark)") == 3
    assert "at least 2 reports" in cli("compare", tmp_path).stderr


def test_names_stay_text_in_csv_markdown_and_html(comparison):
    assert [row["Method"] for row in read_csv(comparison.to_csv())[:4]] == [*SPECIAL_NAMES[:3], "'" + SPECIAL_NAMES[3]]
    assert r"| \[\#1\] \$x^2\$ {\~} \\input \<a\|b\> " in comparison.to_markdown()
    assert "&lt;a|b&gt;" in comparison._repr_html_()


def test_latex_special_characters_are_escaped(comparison):
    assert escape_latex("a_b 5% R&D\n\n#1 $ {x} --y") == r"a\_b 5\% R\&D \#1 \$ \{x\} -{}-y"
    assert escape_latex("\\^~<") == r"\textbackslash{}\textasciicircum{}\textasciitilde{}\textless{}"
    assert r"\caption{Runs\_1 \& 2, at 100\%. " in comparison.to_latex()
    assert "\n" + r"{lr\_1e-4 50\% R\&D} & " in comparison.to_latex()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_and_fits_the_page(comparison, tmp_path):
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(f"{preamble}\n{comparison.to_latex()}\\end{{document}}\n")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "Output written on paper.pdf (1 page" in result.stdout and "Overfull" not in result.stdout
