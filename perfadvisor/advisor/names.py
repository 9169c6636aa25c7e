"""Readable names for kernels, whose own can run to thousands of characters."""

import re

LONGEST = 80
# torch's generic kernels say what they do only in their template arguments.
_GENERIC = re.compile(r"elementwise_kernel|^reduce_kernel|multi_tensor_apply_kernel|^Kernel2?$")
_PURPOSE = re.compile(
    r"\b(?!gpu_kernel|\w*elementwise)(\w*Functor\w*|\w+_kernel\w*|\w+Ops|cutlass_\w+)"
)
_WRAPPERS = ("BinaryFunctor", "AUnaryFunctor", "BUnaryFunctor")


def readable(name: str) -> str:
    plain = name[:4096].replace("(anonymous namespace)::", "").replace("<unnamed>::", "")
    is_cpp = plain.startswith("void ") or re.match(r"[\w:]+(<.*>)?\(.*\)$", plain)
    if is_cpp and (found := re.match(r"(?:void )?(?:\w+::)*(\w+)(.*)", plain)):
        plain, arguments = found.groups()
        purposes = [each for each in _PURPOSE.findall(arguments) if each not in _WRAPPERS]
        if _GENERIC.search(plain) and purposes:
            family = re.sub(r"^(vectorized|unrolled)_|_?[kK]ernel2?$", "", plain)
            plain = f"{family} {purposes[0]}".strip()
    return plain if len(plain) <= LONGEST else plain[: LONGEST - 1] + "…"
