"""Every key of the reference changes what a job does, or is refused."""

import ast
import re
import types

import pytest
import torch
import transformers

from determined_llm.config.data import Source
from determined_llm.config.fields import section_in
from determined_llm.config.job import Job
from determined_llm.config.methods import Distill, Dpo, Grpo
from determined_llm.config.training import SUPPORTED
from determined_llm.training import progress
from determined_llm.training.trainer import StepTrainer
from tests.support import tiny
from tests.support.processes import detllm
from tests.training.test_methods import LETTERS, ROWS

TWO = "resources.slots_per_trial=2"
INFER, EVALUATE, SAMPLED = "task=infer", "task=evaluate", "generation.temperature=1"
PAIRS = ("data.train=pairs.jsonl", "data.validation=pairs.jsonl")
KTO = ("task=kto", "data.train=labelled.jsonl", "data.validation=labelled.jsonl")
GRPO = ("task=grpo", "rewards.own.function=own.py:letters", "grpo.max_completion_length=4")
DROPOUT = "model.config={attention_dropout: 0.5}"
NAN_FILTER = "training.logging_nan_inf_filter"
TOKENIZER = "task=tokenizer"
# Each key's value, and what else the job needs for it to matter.
APPLIED = {
    "task": ["dpo", *PAIRS],
    "lora": ["true"],
    "global_batch_size": ["3"],
    "micro_batch_tokens": ["40"],
    "padding": ["longest"],
    "save_minutes": ["1e-9", "training.save_total_limit=9"],
    "samples": ["1"],
    "mlp_tile_tokens": ["8"],
    "data.shard_mb": ["0.001", "task=prepare", "data.train=long.jsonl"],
    "generation.min_p": ["0.5", INFER, SAMPLED],
    "generation.repetition_penalty": ["0.5", INFER],
    "generation.system": ["Be brief.", INFER],
    "model.name": ["other"],
    "model.config": ["{rms_norm_eps: 0.1}"],
    "model.dtype": ["bfloat16"],
    "model.attention": ["eager"],
    "data.train": ["valid.jsonl"],
    "data.validation": ["train.jsonl"],
    "data.holdout": ["0.4", "data.validation=null"],
    "data.max_length": ["28", "data.overlong=drop"],
    "data.columns": ["{prompt: completion, completion: prompt}"],
    "data.chat_template": ["plain.jinja"],
    "data.overlong": ["truncate", "data.max_length=28", "data.overlong=drop"],
    "data.cache": ["out/tokens"],
    "tokenizer.algorithm": ["unigram", TOKENIZER],
    "tokenizer.vocab_size": ["300", TOKENIZER, "data.train=plain.txt"],
    "prepare_for": ["dpo", "task=prepare", "data.train=pairs.jsonl"],
    "dpo.disable_dropout": ["false", *PAIRS, "task=dpo", "model.config={attention_dropout: 0.5}"],
    "kto.disable_dropout": ["false", *KTO, DROPOUT],
    "reward.disable_dropout": ["false", *PAIRS, "task=reward", DROPOUT],
    "grpo.disable_dropout": ["false", *GRPO, DROPOUT],
    "grpo.num_generations_eval": ["1", *GRPO, DROPOUT],
    "grpo.top_p": ["0.5", *GRPO, DROPOUT],
    "grpo.top_k": ["5", *GRPO, DROPOUT],
    "grpo.min_p": ["0.5", *GRPO, DROPOUT],
    "grpo.repetition_penalty": ["0.3", *GRPO, DROPOUT],
    "teacher.dtype": ["bfloat16", "task=distill", "teacher.name=other"],
    "teacher.config": ["{rms_norm_eps: 0.1}", "task=distill", "teacher.name=other"],
    "output": ["out/elsewhere.jsonl", INFER],
    "input.path": ["train.jsonl", INFER],
    "input.fraction": ["0.5", INFER],
    "input.columns": ["{prompt: completion}", INFER],
    "generation.max_new_tokens": ["2", INFER],
    "generation.temperature": ["1", INFER],
    "generation.top_p": ["0.1", INFER, SAMPLED],
    "generation.top_k": ["2", INFER, SAMPLED],
    "generation.seed": ["1", INFER, SAMPLED],
    "generation.prompt_template": ["'Say {prompt}'", INFER],
    "generation.chat": ["false", INFER],
    "evaluation.metrics": ["token_f1"],
    "evaluation.rows": ["2", EVALUATE],
    "evaluation.window": ["16", EVALUATE],
    "evaluation.stride": ["8", EVALUATE, "evaluation.window=16"],
    "evaluation.against": ["other", EVALUATE],
    "training.activation_checkpointing": ["true"],
    "training.activation_checkpointing_kwargs": [
        "{use_reentrant: true}",
        "training.activation_checkpointing=true",
    ],
    "training.gradient_checkpointing": ["true"],
    "training.gradient_checkpointing_kwargs": [
        "{use_reentrant: true}",
        "training.gradient_checkpointing=true",
    ],
    "training.adam_beta1": ["0.5"],
    "training.adam_beta2": ["0.5"],
    "training.adam_epsilon": ["0.1"],
    "training.bf16": ["true"],
    "training.data_seed": ["1"],
    "training.seed": ["1"],
    "training.train_sampling_strategy": ["sequential"],
    "training.dataloader_drop_last": ["true"],
    "training.dataloader_num_workers": ["1"],
    "training.dataloader_prefetch_factor": ["5", "training.dataloader_num_workers=1"],
    "training.ddp_broadcast_buffers": ["false", TWO],
    "training.ddp_bucket_cap_mb": ["1", TWO],
    "training.ddp_find_unused_parameters": ["false", TWO],
    "training.ddp_timeout": ["99", TWO],
    "training.disable_tqdm": ["true"],
    "training.eval_delay": ["3"],
    "training.eval_on_start": ["false"],
    "training.eval_steps": ["1"],
    "training.eval_strategy": ["'no'"],
    "training.full_determinism": ["true"],
    "training.gradient_accumulation_steps": ["5"],
    "training.per_device_train_batch_size": ["2"],
    "training.per_device_eval_batch_size": ["2"],
    "training.greater_is_better": ["true", "training.load_best_model_at_end=true"],
    "training.load_best_model_at_end": ["true", "training.learning_rate=3"],
    "training.metric_for_best_model": ["loss"],
    "training.learning_rate": ["1e-3"],
    "training.log_on_each_node": ["false", TWO],
    "training.log_level": ["info"],
    "training.log_level_replica": ["error", TWO],
    "training.logging_steps": ["2"],
    "training.logging_first_step": ["true", "training.logging_steps=2"],
    "training.logging_strategy": ["epoch"],
    "training.lr_scheduler_type": ["cosine"],
    "training.lr_scheduler_kwargs": ["{num_cycles: 2}", "training.lr_scheduler_type=cosine"],
    "training.max_grad_norm": ["0.01"],
    "training.max_steps": ["2"],
    "training.num_train_epochs": ["0.5"],
    "training.optim": ["sgd"],
    "training.save_steps": ["1"],
    "training.save_strategy": ["epoch", "training={num_train_epochs: 2}"],
    "training.save_total_limit": ["1"],
    "training.skip_memory_metrics": ["false"],
    "training.warmup_steps": ["2"],
    "training.weight_decay": ["0.5"],
}
# Where a key is applied only with a GPU or in another job, this shows that it is not passed over.
REFUSED = {
    "fp8": ["true"],
    "training.fp16": ["true"],
    "training.tf32": ["true"],
    "training.use_cpu": ["false"],
    "training.ddp_backend": ["nccl", TWO],
    "training.torch_compile_mode": ["fastest", "training.torch_compile=true"],
    "training.greater_is_better": ["true"],
    "training.eval_delay": ["2", "data.validation=false"],
    "training.data_seed": ["1", "training.train_sampling_strategy=sequential"],
    "training.run_name": ["mine"],
    "model.revision": ["main"],
    **{
        f"teacher.{key}": [value, "task=distill", "teacher.name=other"]
        for key, value in {
            "revision": "main",
            "architecture": "llama",
            "tokenizer": "base",
            "own_class": "a.py:A",
            "modules": "{a: 'a.py:A'}",
            "attention": "eager",
        }.items()
    },
    "model.dtype": ["bfloat16", "task=prepare"],
}
# Keys that need a server, a Hub, a master or a model of their own have their own tests.
SHOWN_BY = {
    "parallel/test_deepspeed.py": [
        "deepspeed",
        "training.deepspeed",
        "training.torch_compile_backend",
    ],
    "parallel/test_onebit.py": ["training.optim_args"],
    "data/test_preparing.py": ["input.weight"],
    "data/test_reading.py": ["input.encoding"],
    "data/test_hub_data.py": ["input.subset", "input.split", "input.revision", "input.files"],
    "data/test_replies.py": ["data.template_arguments", "data.special_tokens"],
    "inference/test_reasoning.py": ["generation.template_arguments", "generation.special_tokens"],
    "inference/test_local_engine.py": ["generation.stop", "engine.name"],
    "inference/test_server.py": [
        f"engine.{key}" for key in ("batch_size", "url", "key_variable", "retries", "server_errors")
    ],
    "models/test_architectures.py": [
        *(f"model.{key}" for key in ("architecture", "tokenizer", "own_class", "modules")),
        *("model.trust_remote_code", "training.torch_compile"),
    ],
    "tokenizer/test_tokenizers.py": ["tokenizer.merge_into"],
    "training/test_options.py": ["model.quantization", "training.report_to", "training.project"],
    "training/test_dpo.py": [
        f"dpo.{key}"
        for key in Dpo.model_fields
        if key not in ("disable_dropout", "simpo_gamma", "cpo_alpha")
    ],
    "training/test_post_training.py": [
        *(f"kto.{key}" for key in ("beta", "loss_type", "undesirable_weight")),
        *(f"distill.{key}" for key in Distill.model_fields),
        *(f"grpo.{key}" for key in Grpo.model_fields if f"grpo.{key}" not in APPLIED),
        *("dpo.simpo_gamma", "dpo.cpo_alpha", "reward.center_rewards_coefficient"),
        *("kto.desirable_weight", "rewards.metric", "rewards.weight"),
    ],
    "training/test_method_jobs.py": [
        *(f"rewards.{key}" for key in ("function", "model", "json_schema")),
        *("teacher.name", "teacher.quantization"),
    ],
    "parallel/test_fsdp.py": [
        "training.fsdp",
        *(f"parallel.{key}" for key in ("sequence", "expert", "shard")),
    ],
    "inference/test_constraints.py": [
        f"generation.{key}" for key in ("choices", "json_schema", "logprobs", "n")
    ],
    "inference/test_vllm.py": ["engine.command", "engine.arguments", "engine.tensor_parallel"],
    "tasks/test_journey.py": [
        *("data.system", "data.prompt_template", "evaluation.judge", "evaluation.perplexity"),
        *("early_stopping.patience", "early_stopping.threshold", "training.neftune_noise_alpha"),
        *("export.gguf", "export.llama_cpp"),
    ],
    "pipeline/test_on_one_machine.py": [
        f"stages.{key}" for key in ("name", "config", "set", "after", "require")
    ],
    "data/test_meaning.py": ["data.may_drop", "input.multiline"],
    "data/test_splitting.py": ["input.by"],
    "tasks/test_evaluate.py": ["evaluation.lm_eval"],
    "tasks/test_export.py": ["export.dvc", "export.hub", "export.public"],
    "cluster/test_real_jobs.py": ["export.registry"],
}


def reference_keys():
    for name, field in Job.model_fields.items():
        if section := section_in(field.annotation):
            yield from (f"{name}.{key}" for key in section.model_fields)
        elif name != "training":
            yield name
    yield from (f"training.{name}" for name in SUPPORTED)


def test_no_key_is_left_out():
    assert (
        section_in(Job.model_fields["input"].annotation) is Source
    )  # So it stands for all sources.
    elsewhere = {key for keys in SHOWN_BY.values() for key in keys}
    elsewhere.add("teacher.trust_remote_code")  # A teacher is loaded as any model is.
    assert set(reference_keys()) == {*APPLIED, *REFUSED, *elsewhere, NAN_FILTER}


@pytest.mark.parametrize("file", SHOWN_BY)
def test_the_other_tests_still_use_their_keys(file):
    code = ast.unparse(ast.parse((tiny.ROOT / "tests" / file).read_text()))
    names = [key.rpartition(".")[2] for key in SHOWN_BY[file]]
    assert [name for name in names if not re.search(rf"\b{name}\b", code)] == []


def observe():
    """Prints what leaves no trace in a run folder, from the objects that act on it."""
    original = StepTrainer.training_step
    progress.sys = types.SimpleNamespace(stderr=types.SimpleNamespace(isatty=lambda: True))

    def training_step(self, model, step, *args):
        passes = []
        with self.model.register_forward_pre_hook(lambda *_: passes.append(1)):
            loss = original(self, model, step, *args)
        loader, block = self.callback_handler.train_dataloader, self.model.get_decoder().layers[0]
        seen = {
            "passes": len(passes),
            "validation steps": len(self.eval_dataset or ()),
            "loader": (loader.num_workers, loader.prefetch_factor),
            "recomputing": getattr(
                getattr(block, "_gradient_checkpointing_func", 0), "keywords", 0
            ),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "verbosity": transformers.logging.get_verbosity(),
            "tracks memory": not self._memory_tracker.skip_memory_metrics,
            "best": self.state.best_global_step,
            "bar": any(getattr(each, "_bar", None) for each in self.callback_handler.callbacks),
        }
        if torch.distributed.is_initialized():
            group = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
            ddp = (model.broadcast_buffers, model.bucket_bytes_cap, model.find_unused_parameters)
            self.args.distributed_state.local_process_index, own = 0, self.args.local_process_index
            seen["logs as another node's first rank"] = self.args.should_log
            self.args.distributed_state.local_process_index = own
            seen["ddp"] = (*ddp, group.options._timeout)
        with open("seen", "a") as stream:  # noqa: PTH123
            print(seen, file=stream)
        return loss

    StepTrainer.training_step = training_step


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    inputs = tmp_path_factory.mktemp("inputs")
    tiny.save_model(inputs / "base", initializer_range=0.2)
    tiny.save_model(inputs / "other", initializer_range=0.1)
    tiny.write_jsonl(inputs / "pairs.jsonl", tiny.pairs(6))
    tiny.write_jsonl(inputs / "long.jsonl", tiny.rows(40))
    tiny.write_jsonl(inputs / "labelled.jsonl", ROWS["labelled"])
    (inputs / "own.py").write_text(LETTERS)
    (inputs / "plain.txt").write_text((tiny.ROOT / "LICENSE").read_text())
    (inputs / "plain.jinja").write_text(tiny.CHATML.replace("{{ m.role }}", "{{ m.role }}:"))
    training = tiny.job(inputs, "base", training={"num_train_epochs": 1})
    of_input = {"model": "base", "input": "valid.jsonl"}
    jobs = {
        INFER: of_input | {"generation": {"max_new_tokens": 4}},
        EVALUATE: of_input,
        TOKENIZER: {"data": {"train": "train.jsonl"}, "tokenizer": {"vocab_size": 310}},
        "task=prepare": {"model": "base", "data": {"train": "train.jsonl"}},
    }

    def run(*overrides):
        folder = tmp_path_factory.mktemp("job")
        for path in inputs.iterdir():
            (folder / path.name).symlink_to(path)
        job = next((jobs[override] for override in overrides if override in jobs), training)
        file = tiny.write_experiment(folder / "job.yaml", job, searcher={"name": "single"})
        flags = [word for override in overrides for word in ("--config", override)]
        return detllm("run", file, "--out", "out", *flags, cwd=folder, before=observe), folder

    return run


def outcome(result, folder):
    """All that a job made, apart from timings and from the files that merely repeat the job."""
    result.ok()
    out = folder / "out"
    made = {path.name for path in out.iterdir()} | {p.name for p in out.glob("checkpoints/*")}
    results = ("model/*.safetensors", "answers.jsonl", "scores.json", "tokenizer/tokenizer.json")
    results += ("data/train/*.arrow",)
    contents = [path.read_bytes() for pattern in results for path in sorted(out.glob(pattern))]
    rows = tiny.metric_rows(out, "training") if (out / "model").exists() else []
    rows += tiny.metric_rows(out, "validation") if rows else []
    curves = [(step, sorted(row), row.get("loss"), row.get("eval_loss")) for step, row in rows]
    seen = sorted((folder / "seen").read_text().splitlines()) if rows else None
    return made, contents, curves, seen, tiny.paths(out) if rows else None


@pytest.fixture(scope="module")
def baseline(start):
    known = {}
    return lambda *context: (
        known.get(context) or known.setdefault(context, outcome(*start(*context)))
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "context", [(), (TWO,), (INFER, SAMPLED), (EVALUATE,), (TOKENIZER,)], ids=str
)
def test_the_same_job_has_the_same_outcome(start, baseline, context):
    assert outcome(*start(*context)) == baseline(*context)


@pytest.mark.slow
@pytest.mark.parametrize("key", APPLIED)
def test_applied(start, baseline, key):
    value, *context = APPLIED[key]
    assert outcome(*start(*context, f"{key}={value}")) != baseline(*context)


@pytest.mark.slow
@pytest.mark.parametrize("key", REFUSED)
def test_refused(start, key):
    value, *context = REFUSED[key]
    start(*context, f"{key}={value}")[0].refused(re.sub(r".*\.(ddp_)?", "", key))


def report_nan():
    original = StepTrainer.training_step
    StepTrainer.training_step = lambda *args: original(*args) * torch.nan


@pytest.mark.slow
def test_the_filter_hides_a_loss_that_is_no_number(run):
    run("shown", fault=(report_nan,)).refused("loss is nan")
    run("hidden", f"{NAN_FILTER}=true", fault=(report_nan,)).ok()
