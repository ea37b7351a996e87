"""The `buildsys` command. A subcommand is the attribute `command` of the file with its name, imported on use."""

from __future__ import annotations

import importlib
import logging
import sys
from typing import Any, NoReturn

import click

from buildsys import __version__
from buildsys.errors import BuildError, CheckFailed, VerifierError
from buildsys.system.platform import require_linux

COMMANDS = (
    "init",
    "build",
    "verify",
    "explain",
    "run",
    "inspect",
    "deploy",
    "serve",
    "bench",
    "profile",
    "tune",
    "diff",
    "lock",
    "cache",
    "doctor",
)
_OF_THE_RUNTIME = ("inspect", "bench")
CHECK_FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        package = "buildsys_runtime" if cmd_name in _OF_THE_RUNTIME else "buildsys"
        command: click.Command = importlib.import_module(f"{package}.commands.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        from buildsys.system.termination import cleaning_up  # Other systems cannot import it.

        try:
            with cleaning_up():
                return super().invoke(ctx)
        except KeyboardInterrupt:
            _fail("interrupted", INTERRUPTED)
        except BrokenPipeError:
            raise
        except (BuildError, OSError, MemoryError) as error:
            _fail(
                str(error) or "out of memory",
                CHECK_FAILED if isinstance(error, CheckFailed | VerifierError) else BAD_INPUT,
            )
        except Exception as error:
            # Not imported above, since it brings in NumPy, which `--version` never needs.
            import buildsys_runtime

            if not isinstance(error, buildsys_runtime.Error):
                raise
            _fail(str(error), BAD_INPUT)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(record.getMessage(), err=True)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="buildsys")
def cli() -> None:
    """Turns an ONNX model and a YAML recipe into a small, fast bundle for inference servers."""


def main() -> None:
    try:
        require_linux()
    except BuildError as error:
        _fail(str(error), BAD_INPUT)
    logger = logging.getLogger("buildsys")
    logger.setLevel(logging.INFO)
    logger.handlers = [_Notices()]
    cli(prog_name="buildsys")


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"error: {message}", err=True)
    sys.exit(status)
