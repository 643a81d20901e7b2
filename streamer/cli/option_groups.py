"""Lets several commands share a group of options, which is declared once as a dataclass."""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Any


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each keyword-only parameter whose type is a dataclass with one option for each field of that class.

    Typer reads the expanded signature, and `command` receives an instance of the dataclass.
    """
    groups: dict[str, Any] = {}
    expanded_parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if isinstance(group := parameter.annotation, type) and is_dataclass(group):
            groups[parameter.name] = group
            expanded_parameters += (
                parameter.replace(name=field.name, annotation=field.type, default=field.default)
                for field in fields(group)
            )
        else:
            expanded_parameters.append(parameter)

    @wraps(command)
    def collect_groups(*arguments: Any, **options: Any) -> None:
        for name, group in groups.items():
            values = {field.name: options.pop(field.name) for field in fields(group) if field.name in options}
            options[name] = group(**values)
        command(*arguments, **options)

    collect_groups.__signature__ = inspect.Signature(expanded_parameters)  # type: ignore[attr-defined]
    collect_groups.__annotations__ = {parameter.name: parameter.annotation for parameter in expanded_parameters}
    return collect_groups
