"""`jitcore passes` and `jitcore info`."""

from typing import Annotated

from jitcore.cli.console import errors_as_exit_codes, show_json, show_lines
from jitcore.cli.flags import json_switch
from jitcore.cli.startup import import_optimizer


def passes(as_json: Annotated[bool, json_switch()] = False) -> None:
    """List the passes in running order, with their expected impact."""
    import_optimizer()
    from jitcore.optimizer import registered_passes

    steps = registered_passes()
    if as_json:
        keys = ("name", "impact", "description", "lossy")
        listed = [{key: getattr(step, key) for key in keys} for step in steps]
        show_json({"schema_version": 1, "passes": listed})
    else:
        show_lines([(step.name, f"{step.impact:<10}{step.description}") for step in steps])


def info(as_json: Annotated[bool, json_switch()] = False) -> None:
    """Show versions, CPU, threads and GPU."""
    from jitcore.examine.installation import installation_dict, installation_lines
    from jitcore.runtime import Runtime

    with errors_as_exit_codes():
        if as_json:
            show_json(installation_dict(Runtime()))
        else:
            show_lines(installation_lines(Runtime()))
