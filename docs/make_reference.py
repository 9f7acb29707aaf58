"""Print the page on commands and settings: python docs/make_reference.py > docs/cli.md"""

from collections.abc import Iterable, Iterator
from dataclasses import fields

import click

from cli.main import cli
from cmlp_dgl.config import Config

INTRODUCTION = """\
# Commands and settings

<!-- Written by make_reference.py from the commands themselves. -->

Results go to stdout and progress to stderr. With `--json`, stdout is one JSON object. A user error
gives a short message and a non-zero exit code.

A setting comes from the first of: its flag, the `--config` file, a named dataset's preset for the
paper's recipe, the data. A config file is flat TOML with the flags' names, such as
`batch_size = 1024`. Each run's `config.toml` holds the values that it used, and works as a
`--config` file.
"""


def _iter_option_table(options: Iterable[click.Option]) -> Iterator[str]:
    yield from ("| option | meaning |", "| --- | --- |")
    for option in options:
        usage, text = option.get_help_record(click.Context(cli)) or ("", "")
        cells = (f"`{usage}`", " ".join(text.split()))
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def iter_page_lines() -> Iterator[str]:
    context = click.Context(cli)
    commands = {name: cli.get_command(context, name) for name in cli.list_commands(context)}
    options = {
        name: [option for option in command.params if isinstance(option, click.Option)]
        for name, command in commands.items()
    }
    common_names = {option.name for option in options["train"]} & {
        option.name for option in options["tune"]
    }
    settings = {setting.name for setting in fields(Config)}
    yield INTRODUCTION
    for name, command in commands.items():
        usage = " ".join([name, *command.collect_usage_pieces(click.Context(command))[1:]])
        trains = "recipe" in {option.name for option in options[name]}
        yield from (f"## cmlp {usage}", "", " ".join((command.help or "").split()), "")
        yield from _iter_option_table(
            option for option in options[name] if not (trains and option.name in common_names)
        )
        yield ""
    for title, names in (("Data options", common_names - settings), ("Settings", settings)):
        yield from (f"## {title}", "", "For `train`, `compare` and `tune`.", "")
        yield from _iter_option_table(option for option in options["train"] if option.name in names)
        yield ""


if __name__ == "__main__":
    print("\n".join(iter_page_lines()).rstrip())
