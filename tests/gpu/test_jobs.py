"""Whole jobs on a GPU, beside the same on a CPU. Without one, `make test-gpu` rehearses them."""

import functools
import importlib.util
import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from determined_llm.config.tasks import TRAINING_TASKS
from determined_llm.training.trainer import StepTrainer
from tests.support import agents, families, faults, scripts, tiny, vision
from tests.support.processes import Process, detllm
from tests.tasks.test_infer import read
from tests.training import test_pictures
from tests.training.test_methods import job_for

pytestmark = pytest.mark.gpu
ON_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="a CPU refuses it")
ON_CPU, QUICKLY, LORA = "training.use_cpu=true", "training.torch_compile=false", "lora.r=8"


def require(package):
    """Without importing it, which would start CUDA."""
    if package and not importlib.util.find_spec(package):
        pytest.skip(f"{package} is not installed")


@pytest.fixture
def follows_the_cpu(run, tmp_path):
    """Asserts it of a job that is paused once, and that the GPU's took the `expected` paths."""

    def check(job, only_on_gpu=(), within=0.01, **expected):
        run("cpu", *job, ON_CPU).ok()
        for fault in (faults.pause_at(3), None):
            run("gpu", *job, *only_on_gpu, fault=fault).ok()
        paths, curves = tiny.paths(tmp_path / "gpu"), []
        for name in ("gpu", "cpu"):
            losses = (
                tiny.curve(tmp_path / name),
                tiny.curve(tmp_path / name, "validation", "eval_loss"),
            )
            curves.append([loss for curve in losses for _, loss in curve])
        print(paths, np.abs(np.subtract(*curves)).max())
        assert tiny.resumes(tmp_path / "gpu") == [3]
        if ON_GPU:
            expected = {"device": "cuda", "forward": "flat", "fallbacks": {}} | expected
            assert {key: paths.get(key) for key in expected} == expected
        assert curves[0] == pytest.approx(curves[1], abs=within)

    return check


@pytest.mark.parametrize("task", [task for task in TRAINING_TASKS if task != "grpo"])
def test_each_method(follows_the_cpu, tmp_path, wide_model, task):
    job = job_for(task, tmp_path, wide_model) + [LORA] * (task in ("dpo", "reward"))
    if task == "reward":  # A new head would get other random values in bf16 than in fp32.
        scorer = AutoModelForSequenceClassification.from_pretrained(
            wide_model, num_labels=1, use_kernels=False
        )
        scorer.save_pretrained(tmp_path / "scorer")
        tiny.tokenizer().save_pretrained(tmp_path / "scorer")
        job.append(f"model={tmp_path / 'scorer'}")
    fused_loss = None if task in ("reward", "distill") else True
    follows_the_cpu(
        job, precision="bf16", attention="varlen", compiled_blocks=2, fused_loss=fused_loss
    )


@pytest.mark.parametrize(
    "name", ["gemma3_text", "gemma4_text", "qwen3_moe", "gpt_oss", "qwen3_5_text", "deepseek_v3"]
)
def test_lora_on_each_kind_of_family(follows_the_cpu, tmp_path, name):
    model = families.save(tmp_path / "model", name, **families.for_kernels(name))
    job = [f"model={model}", LORA, "training.learning_rate=1e-3"]
    if name == "gemma4_text":  # Its own pass in bf16 is off by 0.007, on a CPU too.
        follows_the_cpu(job, within=0.03, compiled_blocks=4)
    else:
        follows_the_cpu(job, compiled_blocks=2)


def zero(name):
    return f"training.deepspeed={tiny.ROOT}/deepspeed_configs/{name}.json"


RECOMPUTING = "training.activation_checkpointing=true"
OFFLOADING = [RECOMPUTING, "training.activation_checkpointing_kwargs={offload: true}"]
# The package that it needs, settings for both devices and for the GPU alone, and the paths.
OPTIONS = {
    "fp16": (None, [], [QUICKLY, "training.fp16=true"], {"precision": "fp16"}),
    "fp32": (None, [], [QUICKLY, "training.bf16=false"], {"attention": "flex"}),
    "padded": (None, [], ["padding=longest"], {"forward": "padded"}),
    "fsdp": (None, [], ["training.fsdp=true"], {"wrapper": "FSDP2", "compiled_blocks": 2}),
    "long context": (None, [], [*OFFLOADING, "mlp_tile_tokens=32"], {"tiled_layers": 2}),
    "muon": (None, ["training.optim=muon"], [QUICKLY], {"optimizer": "Muon"}),
    "paged": (
        "bitsandbytes",
        [],
        [QUICKLY, "training.optim=paged_adamw_32bit"],
        {"optimizer": "AdamW (32-bit)"},
    ),
    "nf4": (
        "bitsandbytes",
        [LORA, "model.quantization=nf4"],
        [RECOMPUTING],
        {"compiled_blocks": 2, "fast_layers": 14},
    ),
    "int8": ("bitsandbytes", [LORA, "model.quantization=int8"], [], {}),
    "fp8": ("torchao", [], ["fp8=true"], {"fp8_layers": 14, "compiled_blocks": 2}),
    "zero2": ("deepspeed", [], [zero("zero2")], {"zero_stage": 2}),
    "zero3 offloaded": ("deepspeed", [], [zero("zero3_offload")], {"zero_stage": 3}),
}


@needs_gpu
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(follows_the_cpu, wide_model, name):
    package, common, only_on_gpu, expected = OPTIONS[name]
    require(package)
    job = [f"model.name={wide_model}", "training.learning_rate=1e-3", *common]
    follows_the_cpu(job, only_on_gpu, **expected)


def long_rows(folder, count, length):
    """A job on them. Their keys fill several of the attention kernel's blocks."""
    blocks = np.random.default_rng(0).integers(300, size=(count, length)).tolist()
    rows = [{"input_ids": block[number:]} for number, block in enumerate(blocks)]
    data = {"train": str(tiny.write_jsonl(folder / "long.jsonl", rows)), "validation": False}
    model = tiny.model(hidden_size=256, intermediate_size=1024, head_dim=64)
    model.config.max_position_embeddings = length
    model.save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    job = [f"model={folder / 'model'}", f"data={json.dumps(data | {'max_length': length})}"]
    return [*job, "training.learning_rate=1e-3"]


def test_full_determinism_makes_a_resume_exact(run, tmp_path):
    job = [*long_rows(tmp_path, 15, 1024), "training.full_determinism=true"]
    run("unbroken", *job).ok()
    run("run", *job, fault=faults.pause_at(3)).ok()
    # Resume with an empty compiler cache, as on another node.
    cold = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cold")}
    run("run", *job, launch=functools.partial(detllm, env=cold)).ok()
    assert tiny.resumes(tmp_path / "run") == [3] and not tiny.paths(tmp_path / "run")["fallbacks"]
    tiny.assert_same_weights(tmp_path / "run/model", tmp_path / "unbroken/model")


def leave_little_memory(megabytes):
    """From the first step on."""
    own = StepTrainer.training_step

    def training_step(self, *arguments):
        torch.cuda.empty_cache()
        room = torch.cuda.memory_reserved() + megabytes * 1e6
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
        StepTrainer.training_step = own
        return own(self, *arguments)

    StepTrainer.training_step = training_step


@needs_gpu
def test_running_out_of_memory_halves_the_micro_batch(run, tmp_path):
    job = [*long_rows(tmp_path, 48, 1024), "global_batch_size=16"]
    run("roomy", *job).ok()
    run("tight", *job, fault=(leave_little_memory, 200)).ok()
    roomy, tight = (tiny.paths(tmp_path / name) for name in ("roomy", "tight"))
    assert tight["micro_batch_tokens"] < roomy["micro_batch_tokens"] / 2
    losses = dict(tiny.curve(tmp_path / "roomy"))
    assert dict(tiny.curve(tmp_path / "tight")) == pytest.approx(losses, abs=0.002)


@pytest.mark.parametrize("weights", ["full", "lora", "nf4"])
def test_grpo_learns(run, tmp_path, wide_model, weights):
    job = [*job_for("grpo", tmp_path, wide_model), "training.max_steps=12"]
    if weights == "lora":
        job.append(LORA)
    if weights == "nf4":
        require("bitsandbytes")
        job += [LORA, f"model={{name: {wide_model}, quantization: nf4}}"]
    run("run", *job).ok()
    paths, rewards = (
        tiny.paths(tmp_path / "run"),
        tiny.curve(tmp_path / "run", "validation", "eval_reward"),
    )
    print(paths, rewards)
    assert paths["shared_prompts"] and not paths["fallbacks"]
    assert not ON_GPU or (paths["decoding_attention"], paths["decoding_graphs"]) == ("triton", True)
    assert weights != "lora" or paths["rollout_copies"] >= 2 * 7
    assert rewards[-1][1] > rewards[0][1]


def test_a_tuned_model_is_scored_exported_and_asked(run, tmp_path, wide_model):
    require("llguidance")
    run("run", f"model={wide_model}", LORA, QUICKLY).ok()
    rows, merged = tmp_path / "valid.jsonl", tmp_path / "merged"
    detllm("export", tmp_path / "run", "--to", merged).ok()
    scores = json.loads(detllm("evaluate", "--model", merged, "--data", rows, "--json").ok().stdout)
    last = tiny.curve(tmp_path / "run", "validation", "eval_loss")[-1][1]
    assert scores["loss"] == pytest.approx(last, abs=0.01)

    def infer(name, *flags, env=None):
        output = tmp_path / f"{name}.jsonl"
        log = detllm(
            "infer", "--model", merged, "--input", rows, "--output", output, *flags, env=env
        )
        assert "row by row" not in log.ok().stderr and len(read(output)) == 5
        return read(output)

    (choices := tmp_path / "choices.txt").write_text("my box\nmy lamp\nlate\n")
    here = infer("here", "--choices", choices)
    on_cpu = infer("cpu", "--choices", choices, env={"CUDA_VISIBLE_DEVICES": ""})
    for row, expected in zip(here, on_cpu, strict=True):
        assert row["probabilities"] == pytest.approx(expected["probabilities"], abs=0.02)
    (schema := tmp_path / "schema.json").write_text('{"enum": ["late", "broken"]}')
    for row in infer("json", "--json-schema", schema):
        assert json.loads(row["completion"]) in ("late", "broken")


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_pictures_are_learned_and_answered(follows_the_cpu, tmp_path, name):
    require("torchvision")
    job = [*test_pictures.job_for(tmp_path, name), LORA]
    vision.save(tmp_path / "base", name, initializer_range=0.05)  # So that bf16 rounds less.
    follows_the_cpu(job, picture_features="cached", compiled_blocks=2)

    def first_answers(device, env=None):
        output = tmp_path / f"{device}.jsonl"
        files = ("--input", tmp_path / "rows.jsonl", "--output", output)
        settings = ("--max-new-tokens", 3, "--config", "generation.logprobs=true")
        log = detllm("infer", "--model", tmp_path / "gpu", *files, *settings, env=env).ok()
        assert "Falling back" not in log.stderr
        return read(output)

    pairs = zip(
        first_answers("here"), first_answers("cpu", {"CUDA_VISIBLE_DEVICES": ""}), strict=True
    )
    alike = [(ours, own) for ours, own in pairs if ours["completion"] == own["completion"]]
    assert len(alike) >= 6  # Of 11. In bf16, a near tie may fall the other way.
    for ours, own in alike:
        assert ours["logprob"] == pytest.approx(own["logprob"], abs=0.1)


def test_grpo_with_tools_goes_on_from_earlier_turns(run, tmp_path):
    job = agents.job(tmp_path, agents.save_model(tmp_path / "agent"))
    job = [f"{key}={json.dumps(value)}" for key, value in job.items()]
    for fault in (faults.pause_at(3), None):
        run("run", *job, QUICKLY, fault=fault).ok()
    paths = tiny.paths(tmp_path / "run")
    assert paths["earlier_turns"] == "cached" and not paths["fallbacks"]
    assert tiny.resumes(tmp_path / "run") == [3]
    assert max(turns for _, turns in tiny.curve(tmp_path / "run", name="turns")) > 1


def test_a_search_starts_its_trials_afresh(run, tmp_path, wide_model):
    rates = "training.learning_rate={type: categorical, vals: [1.0e-5, 1.0e-2]}"
    run("run", f"model={wide_model}", QUICKLY, rates, "searcher.name=grid").ok()
    trials = sorted((tmp_path / "run/trials").iterdir())
    assert [tiny.paths(each)["device"] for each in trials] == ["cuda" if ON_GPU else "cpu"] * 2
    slow, quick = (tiny.curve(each)[-1][1] for each in trials)
    assert quick < slow - 0.1


def test_the_callback_resumes_a_script(tmp_path, model_dir):
    def train(name, **options):
        options |= {"use_cpu": not ON_GPU, "bf16": ON_GPU, "full_determinism": True}
        return Process(scripts.train, model_dir, tmp_path / name, **options).wait()

    train("unbroken").ok()
    train("run", interrupt=(4, "SIGTERM"))
    assert not (tmp_path / "run/final").exists()
    train("run").ok()
    tiny.assert_same_weights(tmp_path / "run/final", tmp_path / "unbroken/final")
