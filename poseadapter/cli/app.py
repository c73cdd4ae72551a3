"""The `poseadapter` command."""

from poseadapter.cli import (
    ablate,
    annotate,
    bench,
    curate,
    edit,
    evaluate,
    generate,
    layout,
    layout_export,
    layout_import,
    miniature,
    plan,
    rate,
    review,
    sample,
    serve,
    sources,
    synthetic,
    train,
    train_demo,
)
from poseadapter.cli.runner import create_group, create_root_group, run_app

app = create_root_group(
    *(
        module.app
        for module in (sample, serve, edit, plan, train, evaluate, rate, ablate, bench, miniature, train_demo)
    ),
)
app.add_typer(
    create_group("Show, export, detect and import layouts.", layout.app, layout_export.app, layout_import.app),
    name="layout",
)
app.add_typer(
    create_group(
        "Build and check training sets.", synthetic.app, generate.app, sources.app, annotate.app, curate.app, review.app
    ),
    name="dataset",
)


def main(command: str | None = None) -> None:
    """Run the command line. A launcher script passes the `command` that it wraps."""
    run_app(app, command)
