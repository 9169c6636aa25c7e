"""Readable names for kernels, whose own can run to thousands of characters."""

import re

LONGEST = 80
# torch's generic kernels say what they do only in their template arguments.
_GENERIC = re.compile(r"elementwise_kernel|^reduce_kernel|multi_tensor_apply_kernel")
_PURPOSE = re.compile(
    r"\b(?!gpu_kernel|\w*elementwise)"
    r"(\w*Functor\w*|\w+_kernel\w*|\w+Ops|\w+(?=\(at::TensorIterator))"
)
_WRAPPERS = ("BinaryFunctor", "AUnaryFunctor", "BUnaryFunctor")
#: These only run the class that is their first template argument.
_LAUNCHERS = re.compile(r"device_kernel|[Kk]ernel2?")
_NAME = r"((?:\w+::)*)(\w+)"


def _unmangled(name: str) -> str:
    """Only its names, since no more is shown."""
    parts, at, depth = ["void "], 2, 0
    while at < len(name):
        if length := re.match(r"[1-9]\d*", name[at : at + 4]):
            at += len(length[0]) + int(length[0])
            word = name[at - int(length[0]) : at]
            joint = "::" if parts[-1][-1] not in " <" else ""
            parts += [] if word.startswith("_GLOBAL__N") else [joint + word]
            continue
        # A literal, or a reference to an earlier name.
        token = re.match(r"L[a-z]n?\d+E|[ST][\dA-Z]*_|.", name[at : at + 40], re.DOTALL)
        at += len(token[0]) if token else 1
        if token and token[0] == "I":
            parts, depth = [*parts, "<"], depth + 1
        elif token and token[0] == "E":
            parts.append(", " if depth else "(")
    return "".join(parts)


def readable(name: str, with_namespace: bool = False) -> str:
    plain = _unmangled(name[:4096]) if re.match(r"_Z[NL]*\d", name) else name[:4096]
    plain = plain.replace("(anonymous namespace)::", "").replace("<unnamed>::", "")
    is_cpp = plain.startswith("void ") or re.match(r"[\w:]+(<.*>)?\(.*\)$", plain)
    if is_cpp and (found := re.match(rf"(?:void )?{_NAME}(.*)", plain)):
        namespace, plain, arguments = found.groups()
        purposes = [each for each in _PURPOSE.findall(arguments) if each not in _WRAPPERS]
        if _LAUNCHERS.fullmatch(plain) and (run := re.match(rf"<{_NAME}", arguments)):
            namespace, plain = run.groups()
        elif _GENERIC.search(plain) and purposes:
            family = re.sub(r"^(vectorized|unrolled)_|_kernel$", "", plain)
            plain = f"{family} {purposes[0]}".strip()
        if with_namespace:
            plain = "::".join([*namespace.split("::")[-2:-1], plain])
    return plain if len(plain) <= LONGEST else plain[: LONGEST - 1] + "…"
