"""Shortens kernel names, which can run to thousands of characters."""

import re

MAX_LENGTH = 80
# torch's generic kernels say what they do only in their template arguments.
_GENERIC = re.compile(r"elementwise_kernel|^reduce_kernel|multi_tensor_apply_kernel")
_PURPOSE = re.compile(
    r"\b(?!gpu_kernel|\w*elementwise)"
    r"(\w*Functor\w*|\w+_kernel\w*|\w+Ops|\w+(?=\(at::TensorIterator))"
)
_WRAPPERS = ("BinaryFunctor", "AUnaryFunctor", "BUnaryFunctor")
#: Kernels with these names only run the class that is their first template argument.
_LAUNCHERS = re.compile(r"device_kernel|[Kk]ernel2?")
_NAME = r"((?:\w+::)*)(\w+)"


def _unmangled(name: str) -> str:
    """Demangle the identifiers of a C++ symbol. The rest is never shown, so it is skipped."""
    parts, position, depth = ["void "], 2, 0
    while position < len(name):
        if length := re.match(r"[1-9]\d*", name[position : position + 4]):
            position += len(length[0]) + int(length[0])
            word = name[position - int(length[0]) : position]
            separator = "::" if parts[-1][-1] not in " <" else ""
            parts += [] if word.startswith("_GLOBAL__N") else [separator + word]
            continue
        # Skip a literal, a reference to an earlier name, or else one character.
        token = re.match(r"L[a-z]n?\d+E|[ST][\dA-Z]*_|.", name[position : position + 40], re.DOTALL)
        position += len(token[0]) if token else 1
        if token and token[0] == "I":
            parts, depth = [*parts, "<"], depth + 1
        elif token and token[0] == "E":
            parts.append(", " if depth else "(")
    return "".join(parts)


def readable(name: str, with_namespace: bool = False) -> str:
    short = _unmangled(name[:4096]) if re.match(r"_Z[NL]*\d", name) else name[:4096]
    short = short.replace("(anonymous namespace)::", "").replace("<unnamed>::", "")
    is_cpp = short.startswith("void ") or re.match(r"[\w:]+(<.*>)?\(.*\)$", short)
    if is_cpp and (match := re.match(rf"(?:void )?{_NAME}(.*)", short)):
        namespace, short, arguments = match.groups()
        purposes = [word for word in _PURPOSE.findall(arguments) if word not in _WRAPPERS]
        if _LAUNCHERS.fullmatch(short) and (launched := re.match(rf"<{_NAME}", arguments)):
            namespace, short = launched.groups()
        elif _GENERIC.search(short) and purposes:
            family = re.sub(r"^(vectorized|unrolled)_|_kernel$", "", short)
            short = f"{family} {purposes[0]}".strip()
        if with_namespace:
            short = "::".join([*namespace.split("::")[-2:-1], short])
    return short if len(short) <= MAX_LENGTH else short[: MAX_LENGTH - 1] + "…"
