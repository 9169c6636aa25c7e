"""The entry point of a rank of `train`, in a new interpreter or in a fork of the template."""

import importlib
from types import ModuleType

from perfadvisor.workload import launch


def prepare() -> ModuleType:
    return launch.prepare("perfadvisor.train.rank")


def main() -> None:
    job = prepare().train
    importlib.import_module("perfadvisor.workload.rank").main(job)


if __name__ == "__main__":
    main()
