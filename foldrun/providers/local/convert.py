"""Converts a llama-architecture model from safetensors to an 8-bit GGUF file."""

import json
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import msgspec
import numpy as np
from numpy.typing import NDArray

from foldrun.diagnostics import UserError

DESCRIPTION_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
# llama.cpp selects a pre-tokenizer by name, so this maps a tokenizer's steps to that name. A wrong name would
# garble prompts with no error.
PRE_TOKENIZERS = {("Digits", "ByteLevel"): "smollm", ("ByteLevel",): "gpt-2"}
QUANTIZATION = gguf.GGMLQuantizationType.Q8_0


class LlamaConfig(msgspec.Struct, frozen=True):
    """The part of config.json that shapes the network, with transformers' defaults."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] = 2

    @property
    def key_value_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads


class ModelDescription(NamedTuple):
    name: str
    config: LlamaConfig
    tokenizer: dict[str, Any]
    pre_tokenizer: str
    chat_template: str


def describe(name: str, folder: Path) -> ModelDescription:
    """Reads everything but the weights, and refuses a model that would not convert faithfully."""
    try:
        config, tokenizer, options = (
            json.loads((folder / file).read_bytes()) for file in DESCRIPTION_FILES[:3]
        )
        return ModelDescription(
            name, _config(config), tokenizer, _pre_tokenizer(tokenizer), _chat_template(folder, options)
        )
    except FileNotFoundError as error:
        raise _refusal(name, f"it has no {Path(error.filename).name}") from error
    except (ValueError, KeyError) as error:
        raise _refusal(name, str(error)) from error


def write_gguf(model: ModelDescription, weights: Sequence[Path], target: Path) -> None:
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_name(model.name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, model.config)
    _add_tokenizer(writer, model)
    try:
        for file in weights:
            _add_tensors(writer, model.config, file)
    except (ValueError, KeyError) as error:
        raise _refusal(model.name, f"its weights cannot be read ({error})") from error
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _refusal(name: str, reason: str) -> UserError:
    return UserError(
        f"cannot convert {name}: {reason}", "name a GGUF build of it instead, as org/repo-GGUF:Q4_K_M"
    )


def _config(raw: dict[str, Any]) -> LlamaConfig:
    if raw.get("model_type") != "llama" or raw.get("hidden_act", "silu") != "silu":
        raise ValueError(f"its architecture is {raw.get('model_type')}, not plain llama")
    rope = raw.get("rope_parameters") or {}
    if raw.get("rope_scaling") or rope.get("rope_type", "default") != "default":
        raise ValueError("it uses RoPE scaling")
    if raw.get("quantization_config"):
        raise ValueError("its weights are already quantized")
    return msgspec.convert(raw | rope, LlamaConfig)


def _pre_tokenizer(tokenizer: dict[str, Any]) -> str:
    rule = tokenizer.get("pre_tokenizer") or {}
    kinds = tuple(str(part.get("type")) for part in rule.get("pretokenizers", [rule]))
    if tokenizer["model"].get("type") != "BPE" or tokenizer.get("normalizer") or kinds not in PRE_TOKENIZERS:
        raise ValueError("its tokenizer is not of SmolLM's or GPT-2's kind")
    return PRE_TOKENIZERS[kinds]


def _chat_template(folder: Path, options: dict[str, Any]) -> str:
    file = folder / "chat_template.jinja"
    own = file.read_text(encoding="utf-8") if file.exists() else options.get("chat_template")
    if not isinstance(own, str):
        raise ValueError("it has no chat template, so it is not a chat model")
    if "<|im_start|>" in own and "tools" not in own:
        return files(__package__).joinpath("chatml_tools.jinja").read_text(encoding="utf-8")
    return own


def _add_shape(writer: gguf.GGUFWriter, config: LlamaConfig) -> None:
    head_size = config.head_dim or config.hidden_size // config.num_attention_heads
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config.rope_theta)


def _add_tokenizer(writer: gguf.GGUFWriter, model: ModelDescription) -> None:
    config, bpe = model.config, model.tokenizer["model"]
    known = {index: (text, gguf.TokenType.NORMAL) for text, index in bpe["vocab"].items()}
    for added in model.tokenizer.get("added_tokens", []):
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        known[added["id"]] = (added["content"], kind)
    # The embedding table is often padded past the last token.
    tokens = [known.get(i, (f"[PAD{i}]", gguf.TokenType.UNUSED)) for i in range(config.vocab_size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(model.pre_tokenizer)
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in bpe["merges"]])
    if config.bos_token_id is not None:
        writer.add_bos_token_id(config.bos_token_id)
    ends = config.eos_token_id
    writer.add_eos_token_id(ends[-1] if isinstance(ends, list) else ends)
    writer.add_add_bos_token(False)  # a chat template that needs a BOS token adds it itself
    writer.add_chat_template(model.chat_template)


def _add_tensors(writer: gguf.GGUFWriter, config: LlamaConfig, file: Path) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    block_size, _ = gguf.GGML_QUANT_SIZES[QUANTIZATION]
    for source_name, values in _read_safetensors(file):
        if source_name.endswith("rotary_emb.inv_freq"):  # llama.cpp computes these
            continue
        name = names.get_name(source_name, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise ValueError(f"{source_name} is no part of a llama model")
        if ".attn_q." in name:
            values = _interleave_rotary_pairs(values, config.num_attention_heads)
        elif ".attn_k." in name:
            values = _interleave_rotary_pairs(values, config.key_value_heads)
        if values.ndim == 2 and values.shape[1] % block_size == 0:
            writer.add_tensor(name, gguf.quantize(values, QUANTIZATION), raw_dtype=QUANTIZATION)
        else:
            writer.add_tensor(name, values)


def _interleave_rotary_pairs(values: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """transformers rotates row i of a head with row i + half; llama.cpp rotates neighbouring rows."""
    rows = np.arange(len(values)).reshape(heads, 2, -1).transpose(0, 2, 1).ravel()
    return values[rows]


def _read_safetensors(file: Path) -> Iterator[tuple[str, NDArray[np.float32]]]:
    # The safetensors library cannot give bfloat16 to numpy, and that is what these models are stored in.
    with file.open("rb") as stream:
        header_size = int.from_bytes(stream.read(8), "little")
        if header_size > file.stat().st_size:
            raise ValueError(f"{file.name} is not a safetensors file")
        header = json.loads(stream.read(header_size))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            stream.seek(8 + header_size + start)
            raw = np.frombuffer(stream.read(end - start), np.uint8)
            values = gguf.dequantize(raw, gguf.GGMLQuantizationType[entry["dtype"]])
            yield name, values.reshape(entry["shape"])
