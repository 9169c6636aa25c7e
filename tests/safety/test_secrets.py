"""Tokens and passwords of a command line are neither stored nor shown."""

import json
import shlex
import signal
import stat
import sys
from pathlib import Path

import pytest
from helpers import ROOT, perfadvisor, result_of, start_python, wait_for

from perfadvisor import masking
from perfadvisor.files import state_folder

LOOP = """\
import sys, torch
print(sys.argv)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
for step in range(int(sys.argv[1])):
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(masking, "_known", set())


@pytest.mark.parametrize("secret", ["s3cr3t/Value", "k9z", "$ecret"])
@pytest.mark.parametrize(
    "form",
    [
        "--hf-token {}",
        "--hub_token={}",
        "--wandb-api-key {}",
        "--apiKey {}",
        "--secretkey {}",
        "--db-pw {}",
        "--opts wandb.api_key {}",
        "-password {}",
        "+logger.comet.api_key={}",
        "env AWS_SECRET_ACCESS_KEY={} python train.py",
        "sh -c 'HF_TOKEN={} python train.py'",
        "--try '--db-pass {}'",
        "--data postgres://me:{}@host/db",
        "--url 'https://host/x?sv=1&sig={}&a=2'",
        """--config '{{"lr": 1, "password": "{}"}}'""",
        "--header 'Authorization: {}'",
    ],
)
def test_every_usual_form_is_masked(form, secret):
    masking.remember(words := shlex.split(form.format(secret)))
    shown = masking.masked(shlex.join(words)) + json.dumps(masking.masked_data(words))
    assert secret not in shown and shown.count("***") == 2


def test_what_only_sounds_like_a_secret_is_left():
    line = "--tokenizer bert-base --max-tokens 409600 --pad_token padding --key accuracy"
    line += " --use_auth_token true --num_passes 100000 --token-dropout 0.12345 --pwd /home/me"
    line += " --sig 0.0001 --pat 100000 --modifier_token <new1> --use_auth_token -b 32"
    masking.remember(line.split())
    assert masking.masked(line) == line


def test_a_secret_that_is_also_a_word_is_masked_only_in_its_place():
    masking.remember(words := ["--db", "postgresql://postgres:postgres@db/x", "--token", "tokens"])
    assert masking.masked_data(words)[1::2] == ["postgresql://postgres:***@db/x", "***"]
    assert masking.masked("tokens_per_second, token='tokens'") == "tokens_per_second, token='***'"


def everything_written():
    files = [*state_folder().rglob("*"), *Path().glob("r*.*")]
    return b"".join(path.read_bytes() for path in files if path.is_file())


def test_results_pages_and_logs_have_no_secret_and_are_private():
    Path("train.py").write_text(LOOP)
    flags = ["ladder", "--no-measure", "--opt", "fused_adam", "--allow-unprotected"]
    flags += ["--html", "r.html", "--markdown", "r.md", "--", sys.executable, "train.py"]
    result, done = result_of(*flags, 999, "--hf-token", "my_FAKE<123>")
    failed = perfadvisor(*flags, "x", "--hf-token", "my_FAKE<123>", code=1)
    assert result["optimized_command"][-1] == "***" and "put your secret back" in done.stderr
    assert "FAKE" not in done.stdout + done.stderr + failed.stderr
    assert b"FAKE" not in everything_written() and list(state_folder().glob("*/*.log"))
    for path in [state_folder(), *state_folder().rglob("*")]:
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


def test_the_page_of_an_earlier_releases_result_is_masked_too():
    stored = (ROOT / "tests/released/8ec4526/results/ladder-script.json").read_text()
    Path("old.json").write_text(stored.replace("python train.py", "python train.py --token FAKE12"))
    shown = perfadvisor("report", "old.json").stdout
    perfadvisor("report", "old.json", "--markdown", "r.md")
    assert "--token ***" in shown and "FAKE" not in shown + Path("r.md").read_text()


@pytest.mark.slow
def test_a_ladder_with_a_secret_is_resumed_with_it_and_remeasured_after_an_edit():
    Path("train.py").write_text(LOOP.replace("print(sys.argv)", "assert sys.argv[-1][-1] == '3'"))
    flags = ["--opt", "fused_adam", "--allow-unprotected", "--budget", 1]
    command = ["--", sys.executable, "train.py", 99999, "--token", "my_FAKE123"]
    running = start_python("-m", "perfadvisor", "ladder", *flags[:-2], *command, cold=True)
    [saved] = wait_for(lambda: list(state_folder().glob("*/result.json")))
    running.send_signal(signal.SIGINT)
    running.communicate()
    assert b"FAKE" not in everything_written()
    with Path("train.py").open("a") as script:
        script.write("# edited\n")
    result, done = result_of("ladder", "--resume", *flags[2:])
    assert result["complete"] and "train.py may have changed" in done.stderr
    assert list(saved.parent.iterdir()) == [saved] and not list(state_folder().glob(".key*"))
