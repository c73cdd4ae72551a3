"""Construction and execution of Typer applications, shared by `poseadapter` and `python -m poseadapter.cli.train`."""

import atexit
import gc
import logging
import os
import sys
from functools import partial
from typing import Any

import typer
from typer.core import TyperGroup

from poseadapter.errors import PoseAdapterError

# Warnings that importing diffusers logs, by logger. They concern IP-Adapters and checkpoints serialised by torchao.
_IMPORT_WARNINGS = {
    "transformers.utils.import_utils": "ProcessorPil",
    "torch.utils._pytree": "register_constant() on Enum subclasses",
    "diffusers.quantizers.torchao.torchao_quantizer": "Unable to import `torchao` Tensor objects",
}
_SAMPLING_COMMANDS = {"sample", "edit", "turntable", "evaluate"}


class _ErrorReportingGroup(TyperGroup):
    """A command group that reports user errors as one message with no traceback, and exits with status 1."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (PoseAdapterError, OSError) as error:
            typer.echo(f"Error: {error}", err=True)
        except RuntimeError as error:
            if type(error).__name__ != "OutOfMemoryError":  # compared by name because importing torch is slow
                raise
            typer.echo(
                "Error: The GPU ran out of memory. Use smaller images or batches, or add --offload, --no-t5 or "
                f"--quantize nf4 if this command has them. ({error!s:.200})",
                err=True,
            )
        raise typer.Exit(1)


def create_group(summary: str, *apps: typer.Typer, **options: Any) -> typer.Typer:
    """Return a group with the commands of `apps` and the help text `summary`. `options` are passed to `Typer`."""
    group = typer.Typer(help=summary, no_args_is_help=True, rich_markup_mode=None, **options)
    for app in apps:
        group.add_typer(app)
    return group


def create_root_group(*apps: typer.Typer) -> typer.Typer:
    """Return a top-level group with the commands of `apps`, which reports user errors without a traceback."""
    return create_group(
        "Place and turn objects in generated images, with a caption, a box and three angles each.",
        *apps,
        cls=_ErrorReportingGroup,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


def _lacks_text(text: str, record: logging.LogRecord) -> bool:
    return text not in str(record.msg)


def _skip_final_garbage_collection() -> None:
    """Leave reference cycles to the operating system. Collecting the libraries' takes a fifth of a short command."""
    gc.freeze()
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # triton's bindings would report their uncollected types as leaks


def run_app(app: typer.Typer, command: str | None = None) -> None:
    """Run `app` on `sys.argv`. If `command` is set, it is prepended to the arguments."""
    for name, text in _IMPORT_WARNINGS.items():
        logging.getLogger(name).addFilter(partial(_lacks_text, text))
    arguments = [command, *sys.argv[1:]] if command else sys.argv[1:]
    # A user's code may rely on the final collection to close its files.
    runs_user_code = any(argument.startswith("--adapter-class") for argument in arguments)
    if _SAMPLING_COMMANDS.intersection(arguments[:1]) and not runs_user_code:
        atexit.register(_skip_final_garbage_collection)
    app(arguments if command else None, prog_name="poseadapter")
