"""`poseadapter dataset review`."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from poseadapter.cli.sources import DecisionsOption as DecisionsFile
from poseadapter.errors import PoseAdapterError
lazy from poseadapter.data.review import open_review
lazy from poseadapter.web.review.app import create_review_app
lazy from poseadapter.web.server import run_until_interrupted, serve_in_background

app = typer.Typer()

Port = Annotated[int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1. 0 selects a free port.")]


@app.command()
def review(
    dataset: Annotated[Path, typer.Argument(help="The dataset to review.")],
    decisions: DecisionsFile = None,
    apply: Annotated[bool, typer.Option("--apply", help="Apply saved decisions without a server.")] = False,
    port: Port = 7870,
) -> None:
    """Accept, reject or fix each object on a local page."""
    with _ignore_repeated_interrupts(), open_review(dataset, decisions) as session:
        for problem in session.dataset.problems:
            typer.echo(f"Warning: this row is skipped and left unchanged. {problem}", err=True)
        if not apply:
            with serve_in_background(create_review_app(session), port) as address, run_until_interrupted():
                typer.echo(
                    f"Decisions go to {session.decisions_path}. Ctrl-C ends the review and updates the dataset.",
                    err=True,
                )
                typer.echo(address)
        elif not session.decision_count:
            raise PoseAdapterError(
                f"{session.decisions_path} holds no decisions. Name the right file with --decisions."
            )
        counts = session.count_verdicts()
    typer.echo(f"{counts['accept']:,} accepted, {counts['reject']:,} rejected, {counts[None]:,} undecided")


@contextmanager
def _ignore_repeated_interrupts() -> Iterator[None]:
    """Raise `KeyboardInterrupt` for the first stop signal only, so that a second one cannot skip the final write."""
    handlers = {
        number: signal.getsignal(number)
        for number in signal.Signals
        if number.name in ("SIGINT", "SIGTERM", "SIGHUP") and signal.getsignal(number) != signal.SIG_IGN
    }

    def interrupt_once(*_: object) -> None:
        for number in handlers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in handlers:
        signal.signal(number, interrupt_once)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
