"""How long `--help` and a ladder take. Arguments are passed on to `perfadvisor ladder`."""

import subprocess
import sys
import time

PERFADVISOR = [sys.executable, "-m", "perfadvisor"]


def main() -> None:
    began = time.monotonic()
    subprocess.run([*PERFADVISOR, "--help"], stdout=subprocess.DEVNULL, check=True)
    print(f"--help: {time.monotonic() - began:.2f} s", flush=True)

    began = time.monotonic()
    command = [*PERFADVISOR, "ladder", *sys.argv[1:]]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as ladder:
        for line in ladder.stderr or ():
            print(f"{time.monotonic() - began:4.0f} s  {line}", end="", flush=True)
    print(f"the whole ladder: {time.monotonic() - began:.0f} s")
    sys.exit(ladder.returncode)


if __name__ == "__main__":
    main()
