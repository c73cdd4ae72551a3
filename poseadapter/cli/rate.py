"""`poseadapter rate`: human evaluation."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from poseadapter.cli.review import Port
from poseadapter.errors import PoseAdapterError, require_extra
lazy from poseadapter.evaluation.benchmark import read_benchmark
lazy from poseadapter.evaluation.human.answers import AnswerStore
lazy from poseadapter.evaluation.human.questions import lock_ratings_directory, make_questions
lazy from poseadapter.evaluation.human.results import compute_results
lazy from poseadapter.evaluation.tables import build_rating_table
lazy from poseadapter.web.rating.app import create_rating_app
lazy from poseadapter.web.rating.session import RatingSession
lazy from poseadapter.web.server import run_until_interrupted, serve_in_background

app = typer.Typer()
rate = typer.Typer(help="Collect blind human ratings of images on a local page.", no_args_is_help=True)
app.add_typer(rate, name="rate")


def _register_rating_command(task: Literal["orientation", "study"], summary: str, default_port: int) -> None:
    @rate.command(task, help=summary)
    def serve(
        benchmark: Annotated[Path, typer.Argument(help="The dataset or layouts that the images were generated for.")],
        images: Annotated[list[str], typer.Option(metavar="NAME=DIR", help="A method's images. Repeat it for each.")],
        out: Annotated[
            Path, typer.Option(metavar="DIR", help="Output directory. A rerun with the same inputs resumes.")
        ],
        limit: Annotated[int | None, typer.Option(min=1, help="Rate a random sample of this many cases.")] = None,
        seed: Annotated[int, typer.Option(help="The seed of that sample.")] = 0,
        frame: Annotated[
            Literal["square", "native"] | None,
            typer.Option(help="How non-square layouts lie in square images. `evaluate` generates square ones."),
        ] = None,
        port: Port = default_port,
    ) -> None:
        require_extra("evaluation", "scipy")
        questions = make_questions(task, read_benchmark(benchmark).cases, _parse_methods(images), limit, seed, frame)
        with lock_ratings_directory(out, task, questions):
            rating = RatingSession(questions, AnswerStore(out))
            with serve_in_background(create_rating_app(rating), port) as address, run_until_interrupted():
                typer.echo(f"{len(rating.questions):,} questions a rater. Ctrl-C stops; no answer is lost.", err=True)
                typer.echo(address)
        print_results(out)


_register_rating_command("orientation", 'Ask "Is the object facing [direction]?", which gives Acc_BOV.', 7871)
_register_rating_command("study", "Ask pass or fail for text, orientation and position.", 7872)


@rate.command("results")
def print_results(
    ratings: Annotated[Path, typer.Argument(help="The --out directory of a rating.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Print each method's approval rates, with intervals and rater agreement."""
    require_extra("evaluation", "scipy")
    results = compute_results(ratings)
    tables = ((method, build_rating_table(result)) for method, result in results.items() if result["rows"])
    text = "\n\n".join(f"{method}. {table.title}\n{table}" for method, table in tables)
    typer.echo(json.dumps(results, indent=2) if as_json else text or "Nobody has answered yet.")


def _parse_methods(images: list[str]) -> dict[str, Path]:
    methods: dict[str, Path] = {}
    for argument in images:
        name, _, directory = ("", "", argument) if Path(argument).is_dir() else argument.partition("=")
        path = Path(directory or argument).expanduser()  # shells do not expand ~ after =
        name = name if name and directory else path.resolve().name
        if name in methods:
            raise PoseAdapterError(f'Two methods are called "{name}". Name each one: --images NAME=DIR.')
        methods[name] = path
    return methods
