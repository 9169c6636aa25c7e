"""Reads YAML that users wrote: within limits, with no code run, and with scalars left as text.

The typed model then reads the text. YAML 1.1's own guesses would make 010 eight and 1:30 ninety.
"""

from typing import Any

import yaml

from perfadvisor.errors import BadInput

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
#: After aliases are expanded. The tutorial's file has about 1,000.
MAX_VALUES = 100_000
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                if key.value in seen:
                    problem = f"{key.value} is given twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def _refuse_tag(_: Any, node: yaml.Node) -> None:
    problem = f"the tag {node.tag.replace(_TAG, '!!')} is not allowed; write a plain value"
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


_Loader.yaml_constructors = {
    **{_TAG + kind: yaml.SafeLoader.yaml_constructors[_TAG + kind] for kind in ("map", "seq")},
    **{
        _TAG + kind: yaml.SafeLoader.construct_yaml_str
        for kind in ("str", "int", "float", "bool", "timestamp", "value")
    },
    _TAG + "null": yaml.SafeLoader.construct_yaml_null,
    None: _refuse_tag,
}


def _measure(content: bytes) -> None:
    """Counts what the document would expand to, without expanding it."""
    sizes: dict[str, int] = {}
    opened: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(content, _Loader):
        problem = None
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                problem = f"*{event.anchor} is used inside itself"
            count += sizes.get(event.anchor or "", 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor or ""] = count - before + 1
        count += 1
        if len(opened) > MAX_DEPTH:
            problem = f"it is nested more than {MAX_DEPTH} deep"
        if count > MAX_VALUES:
            problem = f"with its aliases expanded it has over {MAX_VALUES:,} values"
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]


def load(content: bytes, where: str) -> Any:
    if len(content) > MAX_BYTES:
        raise BadInput(f"{where} is over {MAX_BYTES // 1024} KiB, too large for a config.")
    try:
        _measure(content)
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = " ".join(filter(None, (error.context, error.problem)))
        hint = " Indent with spaces, not tabs." if r"'\t'" in problem else ""
        if content.lstrip().startswith(b"```"):
            hint = " Remove the lines of Markdown's ``` around it."
        elif (where_nbsp := content.find("\xa0".encode())) >= 0:
            number = len(content[: where_nbsp + 1].splitlines())
            hint += f" Line {number} has a no-break space; type a plain one."
        raise BadInput(f"{where}{line}: {problem}.{hint}") from None
    except yaml.reader.ReaderError as error:
        raise BadInput(
            f"{where} is not UTF-8 text at position {error.position} ({error.reason}). "
            "Save it as UTF-8."
        ) from None
    except (ValueError, OverflowError):
        raise BadInput(f"{where} has a bad \\ escape. Put that value in single quotes.") from None
    except RecursionError:
        raise BadInput(f"{where} has too long a chain of aliases. Write the values out.") from None
