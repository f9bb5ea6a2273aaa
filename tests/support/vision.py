"""Tiny vision-language models with their real processors, and drawn pictures. All work offline.

Example:

    folder = vision.save(tmp_path / "model", "qwen3_vl")
    rows = vision.rows(tmp_path, 6)  # It writes the pictures, whose paths are relative.
    inputs = vision.plain_inputs(vision.processor("qwen3_vl"), messages, [vision.picture(0)])
"""

import random

import torch
import transformers
from PIL import Image, ImageDraw
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.support import families, tiny

VOCABULARY = 384
SIZES = ((48, 32), (32, 64), (24, 24), (64, 48))
PER_TOKEN = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}
COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")

_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_QWEN = (
    "<|vision_start|><|image_pad|><|vision_end|>",
    {
        "image_token": "<|image_pad|>", "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>",
    },
)  # fmt: skip
# What the chat template writes for a picture, and the tokenizer's named tokens.
_TOKENS = {
    "idefics3": (
        "<image>",
        {
            "image_token": "<image>", "fake_image_token": "<fake_token_around_image>",
            "end_of_utterance_token": "<end_of_utterance>", "global_image_token": "<global-img>",
        },
    ),
    "llava": ("<image>", {"image_token": "<image>"}),
    "gemma3": (
        "<start_of_image>",
        {
            "image_token": "<image_soft_token>", "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
    ),
    "gemma4": (
        "<|image|>",
        {
            "image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>",
            "video_token": "<|video|>", "audio_token": "<|audio|>", "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
        },
    ),
    "mistral3": (
        "[IMG]",
        {
            "image_token": "[IMG]", "image_break_token": "[IMG_BREAK]",
            "image_end_token": "[IMG_END]",
        },
    ),
    "qwen2_5_vl": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_5": _QWEN,
}  # fmt: skip

_TOKENS["smolvlm"] = _TOKENS["idefics3"]

FAMILIES = tuple(_TOKENS)
"""The first SmolVLM's published models are of the type `idefics3`, and SmolVLM2's `smolvlm`."""

_TOKENS |= {
    "qwen2_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    "llava_next": _TOKENS["llava"],
    "llava_onevision": ("<image>", {"image_token": "<image>", "video_token": "<video>"}),
    "internvl": (
        "<IMG_CONTEXT>",
        {
            "image_token": "<IMG_CONTEXT>", "context_image_token": "<IMG_CONTEXT>",
            "start_image_token": "<img>", "end_image_token": "</img>", "video_token": "<video>",
        },
    ),
    "paligemma": _TOKENS["llava"],
}  # fmt: skip

RELATIVES = ("qwen2_vl", "qwen3_vl_moe", "llava_next", "internvl")
"""Further families that work by their kind. `llava_onevision` and `paligemma` have limits."""
_GRIDS = [[16, 32], [32, 16], [32, 32]]


def tokenizer(name):
    marker, named = _TOKENS[name]
    built = PreTrainedTokenizerFast(
        tokenizer_object=tiny.tokenizer().backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<|im_end|>",
        chat_template=_TEMPLATE.replace("MARKER", marker),
        extra_special_tokens=dict(named),
    )
    if name in ("idefics3", "smolvlm"):
        tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        built.add_tokens(tiles, special_tokens=True)
    return built


def processor(name):
    """Return the family's own processor, set up so that a picture takes 4 to 70 tokens."""
    text = tokenizer(name)
    shared = {"tokenizer": text, "chat_template": text.chat_template}
    if name == "idefics3":
        images = transformers.Idefics3ImageProcessor(
            size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
        )
        return transformers.Idefics3Processor(images, image_seq_len=4, **shared)
    if name == "smolvlm":
        images = transformers.SmolVLMImageProcessor(
            size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
        )
        videos = transformers.SmolVLMVideoProcessor()
        return transformers.SmolVLMProcessor(
            images, video_processor=videos, image_seq_len=4, **shared
        )
    if name in _OTHER_PROCESSORS:
        return _OTHER_PROCESSORS[name](shared)
    if name == "llava":
        images = transformers.CLIPImageProcessor(
            size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16}
        )
        return transformers.LlavaProcessor(
            images,
            patch_size=4,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            **shared,
        )
    if name == "gemma3":
        images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
        return transformers.Gemma3Processor(images, image_seq_length=16, **shared)
    if name == "gemma4":
        return transformers.Gemma4Processor(
            feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
            image_processor=transformers.Gemma4ImageProcessor(
                patch_size=4, pooling_kernel_size=2, max_soft_tokens=70
            ),
            video_processor=transformers.Gemma4VideoProcessor(),
            image_seq_length=70,
            **shared,
        )
    if name == "mistral3":
        images = transformers.PixtralImageProcessor(
            size={"longest_edge": 32}, patch_size={"height": 4, "width": 4}
        )
        return transformers.PixtralProcessor(images, patch_size=4, spatial_merge_size=2, **shared)
    images = transformers.Qwen2VLImageProcessor(
        size={"shortest_edge": 256, "longest_edge": 1536}, patch_size=4
    )
    if name == "qwen2_5_vl":
        videos = transformers.Qwen2VLVideoProcessor()
        return transformers.Qwen2_5_VLProcessor(images, video_processor=videos, **shared)
    if name == "qwen2_vl":
        videos = transformers.Qwen2VLVideoProcessor()
        return transformers.Qwen2VLProcessor(images, video_processor=videos, **shared)
    videos = transformers.Qwen3VLVideoProcessor()
    return transformers.Qwen3VLProcessor(images, video_processor=videos, **shared)


_SQUARE = {"height": 16, "width": 16}
_OTHER_PROCESSORS = {
    "llava_next": lambda shared: transformers.LlavaNextProcessor(
        transformers.LlavaNextImageProcessor(
            size={"shortest_edge": 16}, crop_size=_SQUARE, image_grid_pinpoints=_GRIDS
        ),
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        **shared,
    ),
    "llava_onevision": lambda shared: transformers.LlavaOnevisionProcessor(
        transformers.LlavaOnevisionImageProcessor(size=_SQUARE, image_grid_pinpoints=_GRIDS),
        video_processor=transformers.LlavaOnevisionVideoProcessor(),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        **shared,
    ),
    "internvl": lambda shared: transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessor(size=_SQUARE, max_patches=4),
        video_processor=transformers.InternVLVideoProcessor(),
        image_seq_length=4,
        **shared,
    ),
    "paligemma": lambda shared: transformers.PaliGemmaProcessor(
        transformers.SiglipImageProcessor(size=_SQUARE, image_seq_length=16), **shared
    ),
}


def _rotary(sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0} | sections}


_TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4, "initializer_range": 0.2}
_VIT = {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
_QWEN_TOWER = {"depth": 2, "num_heads": 2, "out_hidden_size": 32}
# The settings of the text model, of the tower, and of the whole.
_SHAPES = {
    "idefics3": ({"model_type": "llama"}, _VIT, {"scale_factor": 2}),
    "llava": (
        {"model_type": "llama"},
        _VIT | {"model_type": "clip_vision_model"},
        {"image_seq_length": 16},
    ),
    "gemma3": (
        families.FAMILIES["gemma3_text"],
        _VIT | {"vision_use_head": False},
        {"mm_tokens_per_image": 16},
    ),
    "gemma4": (
        families.FAMILIES["gemma4_text"]
        | {"vocab_size_per_layer_input": VOCABULARY, "use_bidirectional_attention": "vision"},
        {
            "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2,
            "head_dim": 8, "position_embedding_size": 64, "pooling_kernel_size": 2,
        },
        {},
    ),
    "mistral3": (
        {"model_type": "mistral", "sliding_window": None},
        _VIT | {"model_type": "pixtral", "image_size": 32, "head_dim": 8},
        {},
    ),
    "qwen2_5_vl": (
        _rotary({"mrope_section": [2, 1, 1]}),
        _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        {},
    ),
    "qwen3_vl": (
        _rotary({"mrope_section": [2, 1, 1]}),
        _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        {},
    ),
    "qwen3_5": (
        families.FAMILIES["qwen3_5_text"]
        | _rotary({"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}),
        _QWEN_TOWER | {"num_position_embeddings": 16},
        {},
    ),
    "smolvlm": ({"model_type": "llama"}, _VIT, {"scale_factor": 2}),
    "qwen2_vl": (
        _rotary({"mrope_section": [2, 1, 1]}),
        {"depth": 2, "num_heads": 2, "embed_dim": 16, "hidden_size": 32},
        {},
    ),
    "qwen3_vl_moe": (
        families.FAMILIES["qwen3_moe"] | _rotary({"mrope_section": [2, 1, 1]}),
        _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        {},
    ),
    "llava_next": (
        {"model_type": "llama"},
        _VIT | {"model_type": "clip_vision_model"},
        {"image_grid_pinpoints": _GRIDS},
    ),
    "llava_onevision": (
        {"model_type": "qwen2"},
        _VIT | {"model_type": "siglip_vision_model", "vision_use_head": False},
        {"image_grid_pinpoints": _GRIDS},
    ),
    "internvl": ({"model_type": "qwen2"}, _VIT, {"image_seq_length": 4}),
    "paligemma": (
        {"model_type": "gemma", "vocab_size": 1600},  # Its processor adds over 1,000 tokens.
        _VIT | {"model_type": "siglip_vision_model", "vision_use_head": False},
        {"projection_dim": 32, "hidden_size": 32},
    ),
}  # fmt: skip


def model(name, **overrides):
    """Return a model in which pictures change the logits clearly. Overrides are the text's."""
    text, tower, whole = _SHAPES[name]
    text_config = tiny.shape("llama") | {
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "eos_token_id": 1,
        "pad_token_id": None,
    }
    config = AutoConfig.for_model(
        name, text_config=text_config | text | overrides, vision_config=_TOWER | tower, **whole
    )
    vocabulary = tokenizer(name).get_vocab()
    for role, token in _TOKENS[name][1].items():
        if hasattr(config, f"{role}_id"):
            setattr(config, f"{role}_id", vocabulary[token])
    torch.manual_seed(0)
    built = AutoModelForImageTextToText.from_config(config)
    for weight_name, weight in built.named_parameters():
        # Gemma 3's projector starts at zero, and the others' too small to matter.
        is_projector = any(part in weight_name for part in ("projector", "connector", "_vision."))
        if is_projector and weight.ndim == 2:
            torch.nn.init.normal_(weight, std=0.2)
    built.generation_config.eos_token_id = 1
    return built.eval()


def save(folder, name, **overrides):
    model(name, **overrides).save_pretrained(folder)
    processor(name).save_pretrained(folder)
    return folder


def picture(seed, size=None):
    """Draw coloured boxes. Each seed gives another picture, and the size cycles through SIZES."""
    width, height = size or SIZES[seed % len(SIZES)]
    rng = random.Random(seed)
    drawn = Image.new("RGB", (width, height), COLOURS[seed % len(COLOURS)])
    for _ in range(4):
        left = rng.randrange(width)
        top = rng.randrange(height)
        box = (left, top, left + width // 3, top + height // 3)
        ImageDraw.Draw(drawn).rectangle(box, fill=tuple(rng.choices(range(256), k=3)))
    return drawn


def write_picture(folder, seed, size=None):
    path = folder / f"picture{seed}.png"
    picture(seed, size).save(path)
    return path


def rows(folder, count, seed=0, counts=(1, 0, 2)):
    """Return rows with as many pictures as `counts` says in turn, which are written to `folder`."""
    made = tiny.rows(count, seed)
    for index, row in enumerate(made):
        first = 1000 * seed + 3 * index
        seeds = range(first, first + counts[index % len(counts)])
        row["images"] = [write_picture(folder, each).name for each in seeds]
    return made


def user_turn(text, pictures=1):
    """Return a message in which so many pictures come before the text."""
    parts = [{"type": "image"} for _ in range(pictures)]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def plain_inputs(own_processor, messages, pictures, add_generation_prompt=True, **options):
    """Return one chat's inputs for the model's own pass, as plain transformers makes them."""
    text = own_processor.apply_chat_template(messages, add_generation_prompt=add_generation_prompt)
    images = [list(pictures)] if pictures else None
    return own_processor(
        text=[text], images=images, add_special_tokens=False, return_tensors="pt", **options
    )
