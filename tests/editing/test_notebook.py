from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from safetensors.numpy import load_file


@pytest.mark.slow
def test_the_notebook_runs_from_a_layout_to_a_turntable(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[2] / "examples" / "turntable.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, startup_timeout=300).execute(cwd=str(tmp_path))
    output_types = [set(cell.outputs[-1]["data"]) for cell in notebook.cells if cell.cell_type == "code"]
    assert all("image/png" in mime_types for mime_types in output_types[:-1])
    assert "image/gif" in output_types[-1]


@pytest.mark.slow
def test_the_research_notebook_trains_a_subclass_and_compares_it(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[2] / "examples" / "research.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell("assert reports['caption MLP'].overall.miou > 80"))
    NotebookClient(notebook, timeout=600, startup_timeout=300).execute(cwd=str(tmp_path))
    report, comparison, plot = (cell.outputs[-1]["data"] for cell in notebook.cells[7::2])
    assert "Acc22.5" in report["text/html"]
    assert all(text in comparison["text/html"] for text in ("Multi", "caption MLP", "less no control"))
    assert "image/png" in plot
    weights = load_file(tmp_path / "research/caption_mlp/adapter/diffusion_pytorch_model.safetensors")
    assert weights["caption_mlp.2.weight"].shape[1] == 32 and weights["caption_mlp.2.weight"].any()
