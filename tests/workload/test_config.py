from pathlib import Path

import pytest
import yaml
from helpers import SHARED

from perfadvisor.errors import BadInput
from perfadvisor.workload.cluster import find_cluster_rank, first_node
from perfadvisor.workload.config import OTHER_NAMES
from perfadvisor.workload.placement import place
from perfadvisor.workload.request import WorkloadOptions, named_configs

TUTORIAL = SHARED / "data/tutorial-cifar100.yaml"
ON_A_GPU = place("auto", None, gpus=1, cores=16)
FIVE = ["amp", "nhwc", "fused_sgd", "set_to_none", "cudnn_benchmark"]


def read(content, **flags):
    Path("c.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return WorkloadOptions(config_file="c.yaml", **flags).read()


def test_every_named_config_is_valid():
    configs = {
        name: WorkloadOptions(config=name).read().placed(ON_A_GPU) for name in named_configs()
    }
    large = configs["bs2048-warmup-opt"]
    assert (large.lr, large.lr_warmup_epochs, large.optimizations()) == (0.4, 16, FIVE)
    assert {"precision", "fastresnet", "replicas"} < set(configs)


@pytest.mark.skipif(not TUTORIAL.exists(), reason="needs the tutorial's file beside the checkout")
def test_the_tutorials_file_loads_whole_and_our_series_agrees_with_it():
    for name, section in yaml.safe_load(TUTORIAL.read_bytes()).items():
        theirs = WorkloadOptions(config_file=str(TUTORIAL), config=name).read().placed(ON_A_GPU)
        loaded = theirs.model_dump(mode="json")
        assert {key: loaded[OTHER_NAMES.get(key, key)] for key in section} == section
        ours = WorkloadOptions(config=name.replace("default", "bs128")).read().placed(ON_A_GPU)
        assert ours.optimizations() == theirs.optimizations()
        for key in ("lr", "batch_size", "max_epochs", "lr_warmup_epochs", "enable_profiling"):
            assert getattr(ours, key) == getattr(theirs, key), (name, key)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_as_people_type_them(encoding):
    text = "lr: 5e-4\r\nnesterov: yes\r\nEnable-AMP: True\r\nseed: 010\r\nopt: nhwc, compile\r\n"
    config = read((text + "target_accuracy: 35%\r\nepochs: '3'\r\n").encode(encoding))
    assert (config.lr, config.nesterov, config.seed, config.max_epochs) == (5e-4, True, 10, 3)
    assert (config.optimizations(), config.target_accuracy) == (["nhwc", "compile", "amp"], 0.35)


@pytest.mark.parametrize("version", ["version: 1.0", "Version: 1", "version: '1'"])
def test_a_version_an_exponent_an_empty_list_and_a_tab(version):
    config = read(f"{version}\ncheckpoint_every: 1e4\t# often\nopt:\nlr:\t0.5\n")
    assert (config.checkpoint_every, config.optimizations(), config.lr) == (10_000, [], 0.5)


def test_flags_win_over_set_and_set_over_the_file():
    sets = ["seed=2", "num_data_workers=2", "mean=[0, 0, 1]", "enable_amp=no"]
    config = read("seed: 1\nworkers: 1\nlr: 1\nopt: [amp, nhwc]", set=sets, seed=3)
    assert (config.seed, config.workers, config.lr, config.mean) == (3, 2, 1, (0, 0, 1))
    assert config.optimizations() == ["nhwc"]
    assert config.placed(ON_A_GPU).lr == 1
    switched = "enable_amp: yes\nenable_nhwc: no"
    assert read(switched, set=["opt=bf16,nhwc"]).optimizations() == ["bf16", "nhwc"]


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("weight_decy: 1", "unknown key 'weight_decy'. Did you mean weight_decay?"),
        ("only:\n  lr: fast", "c.yaml, section only: lr cannot be 'fast'"),
        ("batch_size: true", "batch_size cannot be 'true'"),
        ("max_epochs: 1:30", "max_epochs cannot be '1:30'"),
        ("lr: 0,1", "lr cannot be '0,1'"),
        ("lr: .nan", "lr cannot be"),
        ("lr:", "lr cannot be empty"),
        ("mean: [1, 2]", "it needs more values"),
        ("lr_milestones: [[4, 1], [2, 0]]", "the epochs must rise"),
        ("lr: 1\nlr: 2", "line 2: lr is given twice"),
        ("workers: 1\nnum_data_workers: 2", "are one setting"),
        ("a: {lr: 1}\nb: {lr: 2}", "Choose one with --config"),
        ("seed: 1\r\nlr:\xa01\r\nflip: no".encode("utf-16"), "Line 2 has a no-break space"),
        ("```yaml\r\nlr: 1\r\n```".encode("utf-8-sig"), "Markdown"),
        ("lr: !!python/object/apply:os.getcwd []", "is not allowed"),
        ("seed: 1\nlr:\xa01\nflip: no", "Line 2 has a no-break space"),
        ("```yaml\nlr: 1\n```", "Markdown"),
        ('data: "C:\\U99999999"', "single quotes"),
        ("# nothing", "has no settings"),
        ("version: 2\nlr: 1", "Upgrade perfadvisor"),
        ("lr: 1 # café".encode("latin-1"), "Save it as UTF-8"),
        ("a: &a [*a]", "used inside itself"),
        pytest.param("lr: " + "[" * 5000, "nested more than 20 deep", id="deep"),
        pytest.param(LAUGHS, "over 100,000 values", id="aliases"),
        pytest.param("#" * 300_000, "over 256 KiB", id="large"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_the_cause(content, message):
    with pytest.raises(BadInput) as refusal:
        read(content)
    assert message in str(refusal.value) and "\n" not in str(refusal.value)


def test_a_slurm_task_finds_its_rank_and_a_batch_script_has_none():
    job = {"SLURM_PROCID": "5", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "71", "SLURM_LOCALID": "1"}
    assert find_cluster_rank(job) is None
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "n[03-04]", "SLURM_GPUS_PER_TASK": "1"}
    task = find_cluster_rank(job | step | {"SLURM_STEP_TASKS_PER_NODE": "4(x2)"})
    assert (task.rank, task.ranks, task.local_ranks, task.address) == (5, 8, 4, "n03")
    assert place("auto", None, gpus=1, cores=8, cluster=task).backend == "nccl"
    uneven = step | {"SLURM_STEP_TASKS_PER_NODE": "3(x2),2", "SLURM_NODEID": "2"}
    wrapped = find_cluster_rank(job | uneven | {"RANK": "7", "WORLD_SIZE": "8"})
    assert (wrapped.rank, wrapped.local_rank, wrapped.local_ranks) == (7, 1, 2)
    assert find_cluster_rank(job | {"MASTER_ADDR": "n03", "ENVIRONMENT": "BATCH"}) is None
    assert first_node("a[1,3]-b[07-09],c") == "a1-b07"
    with pytest.raises(BadInput, match="srun started 8 ranks"):
        place("auto", 4, 4, 8, task)
    with pytest.raises(BadInput, match="Set MASTER_ADDR"):
        find_cluster_rank({"RANK": "0", "WORLD_SIZE": "2"})


@pytest.mark.parametrize(
    ("variables", "has_own"),
    [
        ({"SLURM_NTASKS_PER_GPU": "1"}, True),
        ({"SLURM_NTASKS_PER_GPU": "2"}, False),
        ({"SLURM_GPU_BIND": "single:1"}, True),
        ({"SLURM_GPU_BIND": "map_gpu:0,1,2,3"}, True),
        ({"SLURM_GPU_BIND": "map_gpu:0*4"}, False),
        ({}, False),
    ],
)
def test_a_task_that_slurm_binds_to_a_gpu_has_it_alone(variables, has_own):
    task = {"SLURM_PROCID": "1", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "4", "MASTER_ADDR": "a"}
    assert find_cluster_rank(task | variables).has_own_gpu == has_own
