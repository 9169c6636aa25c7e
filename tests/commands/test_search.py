from pathlib import Path

import pytest
import yaml
from helpers import SMALL, make_job, result_of, squeezed, write_plugin

from perfadvisor.commands.search import _write_winner
from perfadvisor.results.plugin_info import PluginInfo


@pytest.mark.slow
def test_search_leaves_a_config_that_train_takes(images):
    # With large rotated batches, only a very busy machine hides the gain.
    flags = [*SMALL, "--data", images, "--batch-size", 32, "--out", "best.yaml"]
    result, done = result_of("search", *flags, "--opt", "batch_augment,tf32")
    rungs = {rung["name"]: rung for rung in result["rungs"]}
    assert result["trials"][0]["candidate"] == ["batch_augment"]
    winners = ["batch_augment"] * (result["total_verdict"] == "faster")
    assert (result["recommended"], rungs["tf32"]["verdict"]) == (winners, "unavailable")
    assert not winners or rungs["batch_augment"]["numerics"] == "same"
    assert [each["batch_size"] for each in result["batch_sizes"]] == [16, 32, 64, 128]
    assert rungs["baseline"]["step_ms"] and done.stdout.startswith(("Each step", "No change"))
    assert "only advice" in squeezed(done.stdout)
    assert yaml.safe_load(Path("best.yaml").read_text())["opt"] == winners
    trained, _ = result_of("train", "--config-file", "best.yaml", "--out", "o", "--steps", 2)
    assert trained["settings"]["optimizations"] == winners
    assert (trained["settings"]["model"], trained["settings"]["batch_size"]) == ("convnet", 32)


def test_train_takes_the_winners_from_a_config_however_noisy_the_machine(images):
    winners = [PluginInfo(name="batch_augment"), PluginInfo(name="threads", choice="1")]
    _write_winner(make_job([]), winners, [Path("best.yaml")])
    assert yaml.safe_load(Path("best.yaml").read_text())["opt"] == ["batch_augment", "threads=1"]
    flags = [*SMALL, "--data", images, "--out", "o", "--steps", 2]
    trained, _ = result_of("train", "--config-file", "best.yaml", *flags)
    assert sorted(trained["settings"]["optimizations"]) == ["batch_augment", "threads=1"]


@pytest.mark.slow
def test_doctor_tells_working_unavailable_and_wrong_plugins_apart():
    body = """
        @hookimpl
        def perfadvisor_backward(loss):
            (loss / 2).backward()
            return True
    """
    names = "halved,foreach,threads,pool_first,winograd,matmul_conv"
    names += ",activation_checkpointing,cuda_graphs"
    names += ",ddp_bucket_views,ddp_static_graph,ddp_bucket_size,ddp_compress"
    flags = ["--plugin", write_plugin("halved", body), "--opt", names, "--device", "cpu"]
    result, done = result_of("doctor", *flags)
    checks = {c["plugin"]: c for c in result["checks"] if c["clause"] == "workload"}
    assert checks.pop("cuda_graphs")["outcome"] == "skipped"
    assert checks.pop("halved")["outcome"] == "failed" and not result["ok"]
    assert {check["reason"] for check in checks.values()} == {"takes effect; numerics same"}
    assert "Shared memory" in done.stdout and "Failed: halved" in done.stdout


@pytest.mark.gpu
def test_on_a_gpu_every_plugin_keeps_the_contract():
    result, done = result_of("doctor", "--device", "cuda")
    assert result["ok"], done.stdout
    passed = {c["plugin"] for c in result["checks"] if c["reason"].startswith("takes effect")}
    assert {"cuda_graphs", "batch_augment", "compile_max_autotune", "amp_o2"} <= passed


@pytest.mark.gpu
def test_cuda_graphs_resume_under_ddp_with_loss_scaling(images):
    flags = ["--model", "convnet", "--data", images, "--batch-size", 64, "--gpus", 1]
    flags += ["--opt", "amp,nhwc,set_to_none,batch_augment,cuda_graphs", "--set", "drop_last=no"]
    result, _ = result_of("check-resume", *flags, "--crash-at", 30, "--steps", 50)
    assert result["identical"]
