"""Adds keyword arguments to a call, laid out like the arguments that it has."""

from collections.abc import Mapping

import libcst as cst

_NO_SPACE, _SPACE = cst.SimpleWhitespace(""), cst.SimpleWhitespace(" ")


def _whitespace_after(argument: cst.Arg) -> cst.BaseParenthesizableWhitespace:
    comma = argument.comma
    return comma.whitespace_after if isinstance(comma, cst.Comma) else argument.whitespace_after_arg


def _followed_by(
    argument: cst.Arg, whitespace: cst.BaseParenthesizableWhitespace, has_comma: bool = True
) -> cst.Arg:
    if has_comma:
        comma = cst.Comma(whitespace_after=whitespace)
        return argument.with_changes(comma=comma, whitespace_after_arg=_NO_SPACE)
    return argument.with_changes(whitespace_after_arg=whitespace)


def _without_comments(line_break: cst.ParenthesizedWhitespace) -> cst.ParenthesizedWhitespace:
    """Return the line break without its comments."""
    return line_break.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=[])


def with_keywords(call: cst.Call, keywords: Mapping[str, cst.BaseExpression]) -> cst.Call:
    equal = cst.AssignEqual(_NO_SPACE, _NO_SPACE)
    added = [cst.Arg(value, cst.Name(name), equal) for name, value in keywords.items()]
    if not (call.args and added):
        return call.with_changes(args=[*call.args, *added])
    *others, last = call.args
    if isinstance(last.value, cst.GeneratorExp) and not last.value.lpar:
        bracketed = last.value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
        last = last.with_changes(value=bracketed)
    has_comma, closing = isinstance(last.comma, cst.Comma), _whitespace_after(last)
    before = _whitespace_after(others[-1]) if others else call.whitespace_before_args
    between: cst.BaseParenthesizableWhitespace = _SPACE
    after_last = between
    if isinstance(before, cst.ParenthesizedWhitespace) and (others or has_comma):
        # The call has one argument per line. A comment stays on the line that it describes.
        between = after_last = _without_comments(before)
        if isinstance(closing, cst.ParenthesizedWhitespace):
            after_last = closing.with_changes(indent=before.indent, last_line=before.last_line)
            closing = _without_comments(closing)
    arguments = [
        *others,
        _followed_by(last, after_last),
        *(_followed_by(argument, between) for argument in added[:-1]),
        _followed_by(added[-1], closing, has_comma),
    ]
    return call.with_changes(args=arguments)


def with_entries(
    unpacked: cst.BaseExpression,
    defaults: Mapping[str, cst.BaseExpression],
    overrides: Mapping[str, cst.BaseExpression],
) -> cst.Dict:
    """Return `{**defaults, **unpacked, **overrides}`, written out.

    A plain keyword beside `**unpacked` would raise if the dictionary held the same key.
    """
    first, last = (
        [cst.DictElement(cst.SimpleString(f'"{key}"'), value) for key, value in entries.items()]
        for entries in (defaults, overrides)
    )
    if isinstance(unpacked, cst.IfExp | cst.BooleanOperation) and not unpacked.lpar:
        unpacked = unpacked.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    return cst.Dict([*first, cst.StarredDictElement(unpacked), *last])
