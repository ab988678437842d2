"""Lists a command's options in groups."""

from collections.abc import Callable, Iterable
from typing import Any

import click

TARGET, MODEL, REWRITES, SAMPLES = "Target", "Model", "What is rewritten", "Real inputs"
PRECISION, APPLICATION, CHECKS = "Precision", "For the application", "Checks and reports"
SPEED = "Speed"
_ORDER = (TARGET, SPEED, MODEL, REWRITES, SAMPLES, PRECISION, APPLICATION, CHECKS)


class GroupedOption(click.Option):
    def __init__(self, *args: Any, group: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.group = group


class GroupedCommand(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        write_options(self.get_params(ctx), ctx, formatter)


def write_options(parameters: Iterable[click.Parameter], ctx: click.Context, formatter: click.HelpFormatter) -> None:
    groups: dict[str, list[tuple[str, str]]] = {name: [] for name in (*_ORDER, "Other options")}
    for option in parameters:
        if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
            groups[option.group if isinstance(option, GroupedOption) else "Other options"].append(record)
    for name, records in groups.items():
        if records:
            with formatter.section(name):
                formatter.write_dl(records)


def option(group: str, *names: str, **settings: Any) -> Callable[[Any], Any]:
    return click.option(*names, cls=GroupedOption, group=group, **settings)
