"""`elastic submit`."""

import os
import signal
from contextlib import chdir, closing
from pathlib import Path
from typing import Annotated

import typer

from elastic.cli.arguments import ConfigOrRun, Overrides

_FORWARDED_DASHBOARD = "http://127.0.0.1:8265"


def submit(
    config: ConfigOrRun,
    overrides: Overrides = None,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="The cluster's dashboard. By default RAY_API_SERVER_ADDRESS, or RAY_ADDRESS if it is a URL, "
            f"or {_FORWARDED_DASHBOARD}.",
        ),
    ] = None,
    working_dir: Annotated[
        Path, typer.Option(metavar="DIR", help="What the job is sent, and where its relative paths begin.")
    ] = Path(),
    runtime_env: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A Ray runtime environment, in YAML or JSON.")
    ] = None,
    attach: Annotated[
        bool, typer.Option("--attach", help="If the run has a job on the cluster, follow that one.")
    ] = False,
    max_resubmits: Annotated[int, typer.Option(min=0, help="Lost jobs in a row to submit again.")] = 10,
    head_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long to wait for a head that has gone.")
    ] = 3600,
    restart_head: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="A shell command that brings a lost head back.")
    ] = None,
    restart_after: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="The silence after which that command is run.")
    ] = 120,
) -> None:
    """Train as a Ray job, follow its log, and submit it again after a lost job or head.

    Ctrl-C saves and stops the run. The exit codes are those of `train`.
    """
    from elastic.config.files import read_mapping
    from elastic.operations.locate import config_of
    from elastic.reports.terminal import Terminal

    path = config if "://" in config else Path(config).expanduser().absolute()
    # The DeepSpeed file that it may name is folded in here, and its path too begins at the job's folder.
    with chdir(working_dir if working_dir.is_dir() else "."):
        loaded = config_of(path, overrides or ())
    from elastic.cluster.submit.follow import Submission, SubmitOptions

    options = SubmitOptions(
        address=address or _default_address(),
        working_dir=working_dir,
        runtime_env=read_mapping(runtime_env) if runtime_env else {},
        attach=attach,
        max_resubmits=max_resubmits,
        head_timeout=head_timeout,
        restart_head=restart_head,
        restart_after=restart_after,
    )
    with closing(Terminal()) as terminal:
        submission = Submission(loaded, options, terminal.say)

        def ask_to_stop(number: int, _: object) -> None:
            if submission.stop_asked and number == signal.SIGINT:
                raise KeyboardInterrupt
            submission.stop_asked = True

        before = {number: signal.signal(number, ask_to_stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            raise typer.Exit(submission.run())
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def _default_address() -> str:
    cluster = os.environ.get("RAY_ADDRESS", "")
    return os.environ.get("RAY_API_SERVER_ADDRESS") or (
        cluster if cluster.startswith(("http://", "https://")) else _FORWARDED_DASHBOARD
    )
