"""Hugging Face folders of any causal language model: finding, loading and writing them."""

import contextlib
import json
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import options
from safetensors import SafetensorError, safe_open

import autodist as ad
from autodist import nn

with options.needing("finetune"):
    import huggingface_hub
    import torch
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken"]


class Source(NamedTuple):
    """`skeleton` is the model on PyTorch's meta device, which takes `positions` tokens."""

    folder: Path
    skeleton: Any
    tokenizer: Any
    positions: int

    @property
    def vocabulary(self) -> int:
        """How many tokens the model knows. Its tokenizer may have been given more."""
        return getattr(self.skeleton.get_input_embeddings(), "num_embeddings", sys.maxsize)


def find(name_or_folder: str) -> Source:
    """Downloads the model unless it is a folder, and reads all but its weights."""
    transformers.logging.set_verbosity_error()
    if ad.get_rank() > 0:
        transformers.logging.disable_progress_bar()
    is_folder = Path(name_or_folder).is_dir()
    folder = Path(name_or_folder) if is_folder else _download(name_or_folder, SMALL_FILES)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise ValueError(f"its type is {config.model_type!r}, which is no causal language model.")
    is_causal = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_causal:
        raise ValueError("it is a masked language model, which would see the tokens to predict.")
    if getattr(config, "quantization_config", None):
        raise ValueError("its weights are quantized; use the model that they were made from.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise ValueError(f"{folder} has no tokenizer; save the model's own there.")
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if not is_folder:
        _download(name_or_folder, ["model*.safetensors"])
        if not _stored_shapes(folder):
            _download(name_or_folder, ["pytorch_model*.bin"])
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    return Source(folder, skeleton, tokenizer, positions)


def _download(name: str, patterns: list[str]) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*")
        )
    except Exception as error:  # the hub's errors, and its HTTP client's, share no base
        raise ValueError(f"it is no folder, and could not be downloaded. {error}") from None


def is_linear(module: nn.Module) -> bool:
    """GPT-2 and its like have a linear layer that keeps its weight as (in, out)."""
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in blocks_of(child)]


def _saved_tensors(model: nn.Module) -> dict[str, ad.Tensor]:
    """A tied one comes once, under its first name."""
    names = {x: name for name, x in reversed(model.state_dict(keep_vars=True).items())}
    return {name: x for x, name in reversed(names.items())}


def _stored_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    files = [folder / "model.safetensors"]
    if not files[0].exists():
        index = folder / "model.safetensors.index.json"
        names = json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ()
        files = [folder / name for name in set(names)]
    shapes = {}
    for path in files:
        try:
            with safe_open(path, "np") as file:
                shapes |= {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged: {error}") from None
    return shapes


def fill(model: nn.Module, source: Source) -> None:
    """Gives the model, as it lies, the folder's weights. A rank reads only its own parts of those
    that are stored as they are. Others, such as experts stored one by one, are joined in turn."""
    shapes, prefix = _stored_shapes(source.folder), f"{source.skeleton.base_model_prefix}."

    def as_stored(name: str, x: Any) -> dict[str, Any]:
        """`x` in the pieces, and under the names, that the files have for the tensor `name`."""
        for convert in (lambda _, own: own, revert_weight_conversion):
            with contextlib.suppress(Exception):  # as for a tensor that is stored fused with others
                pieces = convert(source.skeleton, {name: x}).items()
                found = {k if k in shapes else k.removeprefix(prefix): y for k, y in pieces}
                if all(shapes.get(key) == y.shape for key, y in found.items()):
                    return found
        return {}

    direct, joined = {}, {}
    for name, x in _saved_tensors(model).items():
        blank = torch.empty(x.shape, device="meta")
        if not (pieces := as_stored(name, blank)):
            return _fill_from_whole(model, source, name)
        if [id(blank)] == list(map(id, pieces.values())):
            direct |= dict.fromkeys(pieces, x)
        else:
            joined[name] = x
    ad.checkpoint.load(source.folder, direct, strict=False)
    for name, x in joined.items():
        # Taking its elements' numbers apart shows where each stored element belongs.
        places, whole = (
            as_stored(name, torch.arange(x.size).view(x.shape)),
            np.empty(x.size, x.dtype),
        )
        pieces = {key: np.empty(shapes[key], x.dtype) for key in places}
        for key, piece in ad.checkpoint.load(source.folder, pieces, strict=False).items():
            whole[places[key].numpy()] = piece
        model.load_state_dict({name: whole.reshape(x.shape)}, strict=False)


def _fill_from_whole(model: nn.Module, source: Source, name: str) -> None:
    options.remark(f"No safetensors file has {name}, so each rank loads the whole model.")
    whole, report = transformers.AutoModelForCausalLM.from_pretrained(
        source.folder, output_loading_info=True, ignore_mismatched_sizes=True
    )
    if report["missing_keys"]:
        raise ValueError(f"its files lack {', '.join(sorted(report['missing_keys'])[:5])}.")
    if report["mismatched_keys"]:
        key, stored, wanted = min(report["mismatched_keys"])
        raise ValueError(f"{key} is {tuple(stored)} in its files, {tuple(wanted)} by config.json.")
    model.load_state_dict(whole.state_dict())


def export(model: nn.Module, source: Source, folder: Path) -> None:
    """Writes the weights in float32, with the settings and the tokenizer. All ranks call it."""
    ad.checkpoint.export(folder / "model.safetensors", _saved_tensors(model))
    if ad.get_rank() == 0:
        config = source.skeleton.config
        config.architectures = [type(source.skeleton).__name__]
        config.save_pretrained(folder)
        source.tokenizer.save_pretrained(folder)
        with contextlib.suppress(FileNotFoundError, shutil.SameFileError):
            name = "generation_config.json"
            shutil.copyfile(source.folder / name, folder / name)


def continued(model: nn.Module, source: Source, prompt: list[int], length: int = 32) -> str:
    """The prompt's end, and the likeliest tokens after it. All ranks call it."""
    length = min(length, source.positions // 2)
    ids, end = (
        ad.to_tensor([prompt[-min(source.positions - length, 256) :]]),
        source.tokenizer.eos_token_id,
    )
    settings = {
        "max_new_tokens": length,
        "do_sample": False,
        "eos_token_id": end,
        "pad_token_id": end,
    }
    tokens = model.eval().generate(ids, attention_mask=ad.ones_like(ids), **settings)
    return source.tokenizer.decode(tokens[0].tolist())
