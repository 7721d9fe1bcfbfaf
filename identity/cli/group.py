"""A group of commands in which no option that the user typed is dropped."""

import copy

import click


class Group(click.Group):
    """Refuses two values for an option that takes one. Click would keep the last without a word."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command:
            settings = {**command.context_settings, "resilient_parsing": True}
            _refuse_two_values(click.Context(command, ctx, name, **settings), rest)
        return name, command, rest


def _refuse_two_values(ctx: click.Context, args: list[str]) -> None:
    # A copy of the command whose options can all be repeated shows every value that was typed.
    command = copy.copy(ctx.command)
    command.params = [copy.copy(parameter) for parameter in command.params]
    single = [p for p in command.params if isinstance(p, click.Option) and not p.multiple]
    for option in single:
        option.multiple = True
    typed, _, _ = command.make_parser(ctx).parse_args(list(args))
    for option in single:
        values = list(dict.fromkeys(typed.get(str(option.name), ())))
        if len(values) < 2:
            continue
        name = max(option.opts, key=len)
        if option.is_flag:
            raise click.UsageError(f"Give only one of {name} and {option.secondary_opts[0]}.", ctx)
        given = " and ".join(map(repr, values))
        raise click.UsageError(f"{name} takes one value, but was given {given}.", ctx)
