"""Every key of the reference changes what a real job does, or is refused by it.

Each table maps a key to a value, followed by the overrides that the job needs for the key to
matter. The job runs once with those alone, and once with the key's value too. A tuple as the value
also holds overrides that are valid only together with it. `SERVICES` stands for a loopback address.
"""

import functools
import json
import re
import string
import sys
import threading
import types

import pytest
import torch
import transformers
from torch.nn.parallel import DistributedDataParallel

from determined_llm.config.data import Source
from determined_llm.config.fields import section_in
from determined_llm.config.inference import Judge
from determined_llm.config.job import Job
from determined_llm.config.stages import MetricBounds
from determined_llm.config.training import SUPPORTED
from determined_llm.training import progress
from determined_llm.training.trainer import StepTrainer
from tests.runtime.servers import serving
from tests.runtime.test_outages import use_hub
from tests.support import agents, tiny, vision
from tests.support.processes import detllm
from tests.tasks.test_export import Hub
from tests.training.test_methods import LETTERS, ROWS

TWO = "resources.slots_per_trial=2"
INFER, EVALUATE, SAMPLED = "task=infer", "task=evaluate", "generation.temperature=1"
PAIRS = ("data.train=pairs.jsonl", "data.validation=pairs.jsonl")
KTO = ("task=kto", "data.train=labelled.jsonl", "data.validation=labelled.jsonl")
GRPO = ("task=grpo", "rewards.own.function=own.py:letters", "grpo.max_completion_length=4")
DROPOUT = "model.config={attention_dropout: 0.5}"
NAN_FILTER = "training.logging_nan_inf_filter"
TOKENIZER = "task=tokenizer"
EXPORT = "task=export"
EVERY_STEP = "training={learning_rate: 0.001, max_steps: 4, save_steps: 1}"
DPO = ("task=dpo", *PAIRS)
DISTILL = ("task=distill", "teacher.name=other")
REPEATED = (*GRPO, "grpo.num_iterations=2")
FSDP = (TWO, "training.fsdp=true")
SHAPE = json.dumps(tiny.shape("llama"))
SCRATCH = f"model={{architecture: llama, tokenizer: base, config: {SHAPE}}}"
SERVER = (INFER, "engine={name: server, url: 'SERVICES/v1'}")
FAILING = (*SERVER, "engine.url=SERVICES/failing", "engine.retries=0")
STANDIN = f"{sys.executable} {tiny.ROOT / 'tests/inference/vllm_standin.py'}"
VLLM = (INFER, "engine.name=vllm", f"engine.command={STANDIN}")
JUDGE = "{model: judge, rubric: Brief, engine: {name: server, url: 'SERVICES/v1'}}"
SCORED = (EVALUATE, "evaluation.metrics=token_f1", "generation.max_new_tokens=2")
JUDGED = (*SCORED, f"evaluation.judge={JUDGE}")
AGENT = (INFER, SAMPLED, "model=caller", "agent.tools=agent_code.py:add")
TIMED = (*AGENT, "agent.tools=timed.py:add")
PICTURED = ("model=seeing", "data.train=pictures/rows.jsonl", "data.validation=false")
PICTURED += ("data.cache=cache",)  # A job that finds kept features reports fewer runs of the tower.
CURATE = "task=curate"
SELECTED = (CURATE, "model=base", "generation={n: 4, temperature: 1, max_new_tokens: 400}")
SELECTED += ("rewards.own.function=own.py:length", "input=splits/test.jsonl")
# The outcome of the job differs.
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
    "training.neftune_noise_alpha": ["5"],
    "training.optim_args": ["momentum=0.5", "training.optim=muon"],
    "training.report_to": ["tensorboard"],
    "training.torch_compile": [("true", "training.torch_compile_backend=eager")],
    "training.torch_compile_backend": [
        "aot_eager",
        "training.torch_compile=true",
        "training.torch_compile_backend=eager",
    ],
    "training.deepspeed": ["{zero_optimization: {stage: 1}}"],
    "deepspeed": [
        "{zero_optimization: {stage: 2}}",
        "training.deepspeed={zero_optimization: {stage: 1}}",
    ],
    "training.fsdp": ["true", TWO],
    "parallel.sequence": ["2", TWO],
    "parallel.shard": ["1", *FSDP],
    "parallel.expert": ["2", *FSDP, "model.name=experts"],
    "early_stopping.patience": ["1", "early_stopping={patience: 9, threshold: 9}", EVERY_STEP],
    "early_stopping.threshold": ["9", "early_stopping.patience=1", EVERY_STEP],
    "model.architecture": ["qwen3", SCRATCH],
    "model.tokenizer": ["switched", SCRATCH],
    "model.own_class": ["layers.py:Doubled", SCRATCH],
    "model.modules": ["{'*.mlp': 'layers.py:Linear'}", SCRATCH],
    "model.quantization": ["nf4", "lora=true"],
    "teacher.name": ["base", *DISTILL],
    "teacher.quantization": ["nf4", *DISTILL],
    "tokenizer.merge_into": ["base", TOKENIZER, "data.train=plain.txt"],
    "data.system": ["Be brief."],
    "data.prompt_template": ["'Say {prompt}'"],
    "data.template_arguments": ["{quiet: true}", "model.name=switched"],
    "data.special_tokens": ["parse", "data.train=spelled.jsonl"],
    "data.train.a.weight": [
        "9",
        "data.train={a: {path: train.jsonl, weight: 1}, b: {path: long.jsonl, weight: 1}}",
    ],
    "input.by": ["[completion]", INFER, "input={path: long.jsonl, fraction: 0.2}"],
    "input.split": ["train", INFER, "input=splits"],
    "dpo.beta": ["0.5", *DPO],
    "dpo.loss_type": ["ipo", *DPO],
    "dpo.loss_weights": ["[2]", *DPO],
    "dpo.label_smoothing": ["0.2", *DPO, "dpo.loss_type=robust"],
    "dpo.f_divergence_type": ["js_divergence", *DPO],
    "dpo.f_alpha_divergence_coef": ["0.9", *DPO, "dpo.f_divergence_type=alpha_divergence"],
    "dpo.ld_alpha": ["0.5", *DPO],
    "dpo.use_weighting": ["true", *DPO],
    "dpo.discopop_tau": ["1", *DPO, "dpo.loss_type=discopop"],
    "dpo.simpo_gamma": ["2", *DPO, "dpo.loss_type=simpo"],
    "dpo.cpo_alpha": ["1", *DPO, "dpo.loss_type=simpo"],
    "kto.beta": ["0.5", *KTO],
    "kto.loss_type": ["apo_zero_unpaired", *KTO],
    "kto.desirable_weight": ["2", *KTO],
    "kto.undesirable_weight": ["2", *KTO],
    "reward.center_rewards_coefficient": ["0.5", *PAIRS, "task=reward"],
    "distill.temperature": ["2", *DISTILL],
    "distill.alpha": ["0.5", *DISTILL],
    "distill.direction": ["reverse", *DISTILL],
    "distill.on_policy": ["true", *DISTILL],
    "distill.max_completion_length": ["2", *DISTILL, "distill.on_policy=true"],
    "grpo.num_generations": ["3", *GRPO],
    "grpo.max_completion_length": ["6", *GRPO],
    "grpo.temperature": ["0.5", *GRPO],
    "grpo.loss_type": ["dr_grpo", *GRPO, "grpo.max_completion_length=60"],
    "grpo.num_iterations": ["2", *GRPO],
    "grpo.importance_sampling_level": ["sequence", *REPEATED],
    "grpo.epsilon": ["0.01", *REPEATED],
    "grpo.epsilon_high": ["0.01", *REPEATED],
    "grpo.delta": ["1.01", *REPEATED],
    "grpo.scale_rewards": ["none", *GRPO],
    "grpo.beta": ["0.5", *GRPO],
    "grpo.use_bias_correction_kl": ["false", *GRPO, "grpo.beta=0.5"],
    "grpo.mask_truncated_completions": ["true", *GRPO, "grpo.max_completion_length=60"],
    "rewards.own.function": ["own.py:length", *GRPO],
    "agent.tools": ["agent_code.py:echo", *AGENT],
    "agent.environment": ["agent_code.py:SeededGame", *AGENT],
    "generation.tool_choice": ["none", *AGENT],
    "agent.max_turns": ["1", *AGENT[:-1], "agent.environment=agent_code.py:SeededGame"],
    "agent.timeout": ["0.05", *TIMED],
    "agent.concurrency": ["1", *TIMED],
    "rewards.own.weight": ["-1", *GRPO],
    "rewards.more.model": ["scorer", *GRPO],
    "rewards.more.metric": ["token_f1", *GRPO],
    "rewards.more.json_schema": ["{const: 1}", *GRPO],
    "generation.n": ["2", INFER, SAMPLED],
    "generation.stop": [json.dumps([*string.ascii_letters]), INFER],
    "generation.choices": ["[box, lamp]", INFER, "generation={}"],
    "generation.json_schema": ["{enum: [a]}", INFER],
    "generation.logprobs": ["true", INFER],
    "generation.template_arguments": ["{quiet: true}", INFER, "model=switched"],
    "generation.special_tokens": ["parse", INFER, "input=spelled.jsonl"],
    "engine.name": [("server", "engine.url=SERVICES/v1"), INFER],
    "engine.url": ["SERVICES/v2", *SERVER],
    "engine.key_variable": ["SERVER_KEY", *SERVER],
    "engine.batch_size": ["1", *SERVER, "engine.url=SERVICES/waiting"],
    "engine.retries": ["1", *FAILING, "engine.server_errors=record"],
    "engine.arguments": ["[--enforce-eager]", *VLLM],
    "engine.tensor_parallel": ["true", *VLLM, TWO],
    "evaluation.worst": ["2", EVALUATE],
    "evaluation.perplexity": ["false", *SCORED],
    "evaluation.lm_eval": ["task.yaml", EVALUATE],
    "evaluation.judge": [JUDGE, *SCORED],
    "evaluation.judge.model": ["another", *JUDGED],
    "evaluation.judge.rubric": ["Polite", *JUDGED],
    "evaluation.judge.engine": ["{name: server, url: 'SERVICES/v2'}", *JUDGED],
    "images.max_pixels": ["256", *PICTURED],
    "images.train": ["all", *PICTURED],
    "images.processor": ["{do_normalize: false}", *PICTURED],
    "curate.duplicates": ["keep", CURATE],
    "curate.exclude": ["[splits/test.jsonl]", CURATE],
    "curate.filters": ["[own.py:is_first]", CURATE],
    "curate.min_reward": ["100000", *SELECTED],
    "curate.best": ["2", *SELECTED],
    "curate.pairs": ["true", *SELECTED],
    "export.hub": ["team/mine", EXPORT],
    "export.public": ["true", EXPORT, "export.hub=team/mine"],
}
# The job is refused without the key, in words that hold the phrase, and runs with it.
NEEDED = {
    "model.trust_remote_code": ("trust_remote_code", ["true", "model.name=remote"]),
    "teacher.trust_remote_code": ("trust_remote_code", ["true", *DISTILL, "teacher.name=remote"]),
    "data.may_drop": ("may_drop", ["[reasoning]", "data.train=reasoning.jsonl"]),
    "input.encoding": ("encoding", ["cp1252", INFER, "input=western.csv"]),
    "input.multiline": ("multiline", ["true", INFER, "input=quoted.csv"]),
    "engine.server_errors": ("500", ["record", *FAILING]),
    "engine.command": ("no-such-vllm", [STANDIN, *VLLM, "engine.command=no-such-vllm"]),
}
# The job is refused. Where a key needs a GPU, a program or another kind of job to be
# applied, this shows that it is not passed over.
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
    "training.project": ["mine"],
    "input.weight": ["1", INFER],
    "input.subset": ["small", INFER],
    "input.revision": ["main", INFER],
    "input.files": ["a.jsonl", INFER],
    "export.dvc": ["true", EXPORT],
    "export.gguf": ["q8_0", EXPORT],
    "export.llama_cpp": ["splits", EXPORT, "export.gguf=q8_0"],
}
# Each changes the first stage of a pipeline of two, and with that the pipeline's outcome.
STAGE_CHANGES = {
    "stages.name": {"name": "renamed"},
    "stages.config": {"config": "longer.yaml"},
    "stages.set": {"set": {"generation.max_new_tokens": 4}},
    "stages.after": {"after": "second"},
    "stages.require": {"require": {"errors": {"min": 1}}},
    "stages.require.min": {"require": {"rows": {"min": 3}}},
    "stages.require.max": {"require": {"rows": {"max": 1}}},
}


def reference_keys():
    for name, field in Job.model_fields.items():
        if section := section_in(field.annotation):
            yield from (f"{name}.{key}" for key in section.model_fields)
        elif name != "training":
            yield name
    yield from (f"training.{name}" for name in SUPPORTED)
    yield from (f"evaluation.judge.{key}" for key in Judge.model_fields)
    yield from (f"stages.require.{key}" for key in MetricBounds.model_fields)


def test_no_key_is_left_out():
    # The keys of `input` stand for those of every source.
    assert section_in(Job.model_fields["input"].annotation) is Source
    tried = [*APPLIED, *NEEDED, *REFUSED, *STAGE_CHANGES, NAN_FILTER, "export.registry"]
    without_reward_names = {re.sub(r"^rewards\.\w+", "rewards", key) for key in tried}
    assert set(reference_keys()) - without_reward_names == set()


class Services:
    """A chat server, a Hub and a master that lets nobody in. They note what they are asked."""

    def __init__(self):
        self.hub = Hub()
        self.requests = []
        self.first_request = threading.Lock()
        self.second_request = threading.Event()

    def __call__(self, request):
        if request.path.startswith("/api/v1/"):
            self.requests.append(("master", "", ""))
            return 401, {}
        if "completions" not in request.path:
            return self.hub(request)
        body = request.body.decode()
        self.requests.append((request.path, request.headers.get("Authorization", ""), body))
        if request.path.startswith("/failing") and '"0 ' in body:
            return 500, {}
        text = json.dumps({"grade": 5})
        if request.path.startswith("/waiting"):  # The first answer tells whether it was alone.
            if self.first_request.acquire(blocking=False):
                self.requests.append(("alone", str(not self.second_request.wait(3)), ""))
            else:
                self.second_request.set()
        return 200, {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}

    def seen(self):
        return sorted(self.requests), self.hub.private, sorted(self.hub.files)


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
            "traced by AOTAutograd": bool(torch._dynamo.utils.counters["aot_autograd"]),
            "best": self.state.best_global_step,
            "bar": any(getattr(each, "_bar", None) for each in self.callback_handler.callbacks),
        }
        if isinstance(model, DistributedDataParallel):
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


OWN_LAYERS = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM

class Linear(torch.nn.Linear):
    def __init__(self, config):
        super().__init__(config.hidden_size, config.hidden_size)

class Doubled(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens.register_forward_hook(lambda module, ids, states: 2 * states)

class RemoteConfig(LlamaConfig):
    model_type = "remote"

class Remote(LlamaForCausalLM):
    config_class = RemoteConfig
"""
LENGTH = """
def length(prompts, completions, **columns):
    return [len(text.encode()) for text in completions]
"""
FILTER = """
def is_first(row):
    return row["prompt"].startswith("0 ")
"""
TIMED_TOOL = '''
import time

running = []

def add(a: int, b: int) -> bool:
    """Say whether another call runs beside this one.

    Args:
        a: One.
        b: Two.
    """
    running.append(a)
    time.sleep(0.3)
    is_alone = len(running) == 1
    running.pop()
    return is_alone
'''


def save_models(inputs):
    agents.save_model(inputs / "caller", calls=agents.CALLS[:2], texts=agents.TEXTS[:1])
    tiny.save_model(inputs / "base", initializer_range=0.2)
    tiny.save_model(inputs / "other", initializer_range=0.1)
    tiny.save_model(inputs / "experts", "mixtral")
    vision.save(inputs / "seeing", "llava")
    tiny.save_model(inputs / "switched", initializer_range=0.2)
    with_switch = "{% if not quiet %}please {% endif %}" + tiny.CHATML
    tiny.tokenizer(with_switch).save_pretrained(inputs / "switched")

    config = tiny.model(num_labels=1, pad_token_id=3).config
    scorer = transformers.AutoModelForSequenceClassification.from_config(config)
    scorer.save_pretrained(inputs / "scorer")
    tiny.tokenizer().save_pretrained(inputs / "scorer")

    remote = tiny.save_model(inputs / "remote")
    (remote / "layers.py").write_text(OWN_LAYERS)
    classes = {"AutoConfig": "layers.RemoteConfig", "AutoModelForCausalLM": "layers.Remote"}
    values = json.loads((remote / "config.json").read_text())
    values |= {"model_type": "remote", "auto_map": classes}
    (remote / "config.json").write_text(json.dumps(values))


def write_files(inputs):
    tiny.write_jsonl(inputs / "pairs.jsonl", tiny.pairs(6))
    tiny.write_jsonl(inputs / "long.jsonl", tiny.rows(40))
    tiny.write_jsonl(inputs / "labelled.jsonl", ROWS["labelled"])
    spelled = [row | {"prompt": f"{row['prompt']} </s>"} for row in tiny.rows(4)]
    tiny.write_jsonl(inputs / "spelled.jsonl", spelled)
    reply = {"role": "assistant", "content": "my box", "reasoning_content": "late"}
    chat = [{"role": "user", "content": "the order"}, reply]
    tiny.write_jsonl(inputs / "reasoning.jsonl", [{"messages": chat}])
    tiny.write_jsonl(inputs / "twice.jsonl", 2 * tiny.rows(4))
    (inputs / "pictures").mkdir()
    tiny.write_jsonl(inputs / "pictures/rows.jsonl", vision.rows(inputs / "pictures", 4))
    (inputs / "splits").mkdir()
    tiny.write_jsonl(inputs / "splits/train.jsonl", tiny.rows(3))
    tiny.write_jsonl(inputs / "splits/test.jsonl", tiny.rows(2))
    (inputs / "western.csv").write_text("prompt,completion\nmy café,late\n", encoding="cp1252")
    joined_lines = 'order 1,"box\norder 2,box\norder 3,box\norder 4,box"\n'
    (inputs / "quoted.csv").write_text(f"prompt,completion\n{joined_lines}order 5,box\n")
    (inputs / "plain.txt").write_text((tiny.ROOT / "LICENSE").read_text())
    (inputs / "plain.jinja").write_text(tiny.CHATML.replace("{{ m.role }}", "{{ m.role }}:"))
    (inputs / "own.py").write_text(LETTERS + LENGTH + FILTER)
    (inputs / "layers.py").write_text(OWN_LAYERS)
    (inputs / "timed.py").write_text(TIMED_TOOL)
    agents.write_files(inputs)
    task = {
        "task": "mine",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(inputs / "long.jsonl")},
        "test_split": "train",
        "output_type": "loglikelihood",
        "doc_to_text": "prompt",
        "doc_to_target": "completion",
    }
    (inputs / "task.yaml").write_text(json.dumps(task))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    save_models(folder)
    write_files(folder)
    return folder


@pytest.fixture(scope="module")
def start(tmp_path_factory, inputs):
    """Runs a job in a new folder. Returns the result, the folder and what the services saw."""
    training = tiny.job(inputs, "base", training={"num_train_epochs": 1})
    of_input = {"model": "base", "input": "valid.jsonl"}
    jobs = {
        INFER: of_input | {"generation": {"max_new_tokens": 4}},
        EVALUATE: of_input,
        CURATE: {"input": "twice.jsonl"},
        EXPORT: {"model": "base", "output": "out/export"},
        TOKENIZER: {"data": {"train": "train.jsonl"}, "tokenizer": {"vocab_size": 310}},
        "task=prepare": {"model": "base", "data": {"train": "train.jsonl"}},
    }

    def run(*overrides):
        folder = tmp_path_factory.mktemp("job")
        for path in inputs.iterdir():
            (folder / path.name).symlink_to(path)
        job = next((jobs[override] for override in overrides if override in jobs), training)
        file = tiny.write_experiment(folder / "job.yaml", job, searcher={"name": "single"})
        env = {
            "SERVER_KEY": "not-a-real-key",
            "HF_TOKEN": "hf_notReal",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "LLAMA_CPP": "",
            "STARTS": str(folder / "vllm_starts"),
        }
        if "engine.name=vllm" in overrides:
            env["CUDA_VISIBLE_DEVICES"] = "6,7"
        services = Services()
        with serving(services) as url:
            env["DET_MASTER"] = url  # Otherwise the client would try its default address.
            flags = []
            for override in overrides:
                flags += ["--config", override.replace("SERVICES", url)]
            before = functools.partial(prepare_process, url, folder)
            result = detllm("run", file, "--out", "out", *flags, cwd=folder, env=env, before=before)
        return result, folder, services.seen()

    return run


def prepare_process(url, folder):
    use_hub(url, folder / "hub-cache")
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(folder / "modules")
    observe()


def outcome(result, folder, seen_by_services):
    """All that a job made, apart from timings and from the files that merely repeat the job."""
    result.ok()
    if (folder / "vllm_starts").exists():  # The stand-in's answers hold port numbers.
        return vllm_arguments(folder)
    out = folder / "out"
    made = {path.name for path in out.iterdir()} | {p.name for p in out.glob("checkpoints/*")}
    results = ("model/*.safetensors", "answers.jsonl", "scores.json", "tokenizer/tokenizer.json")
    results += ("data/train/*.arrow", "curated.jsonl")
    contents = [path.read_bytes() for pattern in results for path in sorted(out.glob(pattern))]
    rows = tiny.metric_rows(out, "training") if (out / "model").exists() else []
    rows += tiny.metric_rows(out, "validation") if rows else []
    curves = [(step, sorted(row), row.get("loss"), row.get("eval_loss")) for step, row in rows]
    seen = sorted((folder / "seen").read_text().splitlines()) if rows else None
    return made, contents, curves, seen, tiny.paths(out) if rows else None, seen_by_services


def vllm_arguments(folder):
    """Return the command line of each server that the job started, without its port and folder."""
    commands = []
    for line in (folder / "vllm_starts").read_text().splitlines():
        command = " ".join(json.loads(line)["arguments"]).replace(str(folder), "")
        commands.append(re.sub(r"--port \d+", "", command))
    return commands


@pytest.fixture(scope="module")
def baseline(start):
    return functools.cache(lambda *context: outcome(*start(*context)))


def with_key(key, case):
    """Return a case's overrides, with those that set the key at their end."""
    value, *context = case
    value, *companions = value if isinstance(value, tuple) else (value,)
    return *context, f"{key}={value}", *companions


@pytest.mark.slow
@pytest.mark.parametrize(
    "context",
    [
        (),
        (TWO,),
        (SCRATCH,),
        GRPO,
        FSDP,
        (INFER, SAMPLED),
        SERVER,
        VLLM,
        (EVALUATE,),
        JUDGED,
        (EXPORT, "export.hub=team/mine"),
        (TOKENIZER,),
        PICTURED,
        SELECTED,
    ],
    ids=lambda context: " ".join(context)[:40],
)
def test_the_same_job_has_the_same_outcome(start, baseline, context):
    assert outcome(*start(*context)) == baseline(*context)


@pytest.mark.slow
@pytest.mark.parametrize("key", APPLIED)
def test_applied(start, baseline, key):
    assert outcome(*start(*with_key(key, APPLIED[key]))) != baseline(*APPLIED[key][1:])


@pytest.mark.slow
@pytest.mark.parametrize("key", NEEDED)
def test_needed(start, key):
    phrase, case = NEEDED[key]
    start(*case[1:])[0].refused(phrase)
    start(*with_key(key, case))[0].ok()


@pytest.mark.slow
@pytest.mark.parametrize("key", REFUSED)
def test_refused(start, key):
    start(*with_key(key, REFUSED[key]))[0].refused(re.sub(r".*\.(ddp_)?", "", key))


@pytest.mark.slow
def test_only_an_export_to_the_registry_asks_the_master(start):
    result, _, (requests, *_) = start(EXPORT)
    assert result.ok() and not requests
    result, _, (requests, *_) = start(EXPORT, "export.registry=mine")
    assert result.refused("Determined master") and requests[0][0] == "master"


@pytest.fixture(scope="module")
def pipeline_outcome(tmp_path_factory, inputs):
    """Runs two stages of `infer`. Returns the status, and each stage's answers in their order."""

    @functools.cache
    def run(key=None):
        folder = tmp_path_factory.mktemp("pipeline")
        job = {"task": "infer", "model": str(inputs / "base"), "input": str(inputs / "splits")}
        single = {"searcher": {"name": "single"}}
        for name, tokens in (("short.yaml", 2), ("longer.yaml", 4)):
            generation = {"generation": {"max_new_tokens": tokens}}
            tiny.write_experiment(folder / name, job | generation, **single)
        first = {"name": "first", "config": "short.yaml", "require": {"rows": {"min": 2, "max": 2}}}
        stages = [first | STAGE_CHANGES.get(key, {}), {"name": "second", "config": "short.yaml"}]
        tiny.write_experiment(folder / "all.yaml", {"task": "pipeline", "stages": stages}, **single)
        result = detllm("run", "all.yaml", "--out", "out", cwd=folder)
        assert result.status in (0, 1) and "Traceback" not in result.stderr, result.stderr
        answers = sorted(folder.rglob("answers.jsonl"), key=lambda path: path.stat().st_mtime_ns)
        return result.status, [(path.parent.name, path.read_text()) for path in answers]

    return run


@pytest.mark.slow
def test_the_same_pipeline_has_the_same_outcome(pipeline_outcome):
    assert pipeline_outcome() == pipeline_outcome("no change")


@pytest.mark.slow
@pytest.mark.parametrize("key", STAGE_CHANGES)
def test_applied_to_a_stage(pipeline_outcome, key):
    status, answers = pipeline_outcome()
    assert status == 0 and [name for name, _ in answers] == ["first", "second"]
    assert pipeline_outcome(key) != (status, answers)


def report_nan():
    original = StepTrainer.training_step
    StepTrainer.training_step = lambda *args: original(*args) * torch.nan


@pytest.mark.slow
def test_the_filter_hides_a_loss_that_is_no_number(run):
    run("shown", fault=(report_nan,)).refused("loss is nan")
    run("hidden", f"{NAN_FILTER}=true", fault=(report_nan,)).ok()
