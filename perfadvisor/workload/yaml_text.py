"""Reads YAML that users wrote, within limits and without running code. Scalars stay text.

The typed model converts the text. YAML 1.1's own rules would read 010 as eight and 1:30 as ninety.
"""

from typing import Any, NoReturn

import yaml

from perfadvisor.errors import BadInput

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
#: The limit on values once aliases are expanded. The tutorial's file has about 1,000.
MAX_VALUES = 100_000
#: A message may quote a key or a tag, which can be of any length.
MAX_QUOTED = 300
_TAG = "tag:yaml.org,2002:"
_AS_TEXT = ("int", "float", "bool", "timestamp", "value")
_PLAIN_TAGS = ("!", "str", "map", "seq", "null", "merge", *_AS_TEXT)


def _refuse(problem: str, mark: Any) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _refuse_repeated_keys(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in mapping.value:
        if str(key.value) in seen and key.tag != _TAG + "merge":
            _refuse(f"{key.value} is given twice; keep one", key.start_mark)
        seen.add(str(key.value))


class _Loader(yaml.SafeLoader):
    yaml_constructors = yaml.SafeLoader.yaml_constructors | {
        _TAG + kind: yaml.SafeLoader.construct_yaml_str for kind in _AS_TEXT
    }
    depth = values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Enforce the limits, and refuse unusual tags and repeated keys, which PyYAML accepts.

        It counts the values that an alias stands for without expanding it.
        """
        event, before = self.peek_event(), self.values
        if self.depth > MAX_DEPTH:
            _refuse(f"it is nested more than {MAX_DEPTH} deep", event.start_mark)
        if (tag := getattr(event, "tag", None)) and tag.removeprefix(_TAG) not in _PLAIN_TAGS:
            problem = f"the tag {tag.replace(_TAG, '!!')} is not allowed; write a plain value"
            _refuse(problem, event.start_mark)
        self.depth += 1
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            node.size = self.values - before + 1
        elif not hasattr(node, "size"):
            _refuse(f"*{event.anchor} is used inside itself", event.start_mark)
        self.values = before + node.size
        if self.values > MAX_VALUES:
            _refuse(
                f"with its aliases expanded it has over {MAX_VALUES:,} values", event.start_mark
            )
        if isinstance(event, yaml.MappingStartEvent):
            _refuse_repeated_keys(node)
        return node


def _hint(mark: Any) -> str:
    """Return the fix for a syntax error whose cause is hard to see, or an empty string."""
    text = mark.buffer  # as PyYAML decoded it, so the file's encoding does not matter
    if text.lstrip("\ufeff \r\n").startswith("```"):
        return " Remove the lines of Markdown's ``` around it."
    if (position := text.find("\xa0")) >= 0:
        line = len(text[: position + 1].splitlines())
        return f" Line {line} has a no-break space; type a plain one."
    return ""


def load(content: bytes, where: str) -> Any:
    if len(content) > MAX_BYTES:
        raise BadInput(f"{where} is over {MAX_BYTES // 1024} KiB, too large for a config.")
    try:
        # YAML allows tabs between tokens, but PyYAML does not.
        text = yaml.reader.Reader(content).buffer.rstrip("\0").expandtabs()
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark: Any = error.problem_mark
        line = f", line {mark.line + 1}" if mark else ""
        problem = " ".join(filter(None, (error.context, error.problem)))[:MAX_QUOTED]
        hint = _hint(mark) if mark else ""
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
