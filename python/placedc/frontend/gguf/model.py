"""A GGUF file as a transformers model on the meta device, and the weights that go with it."""

import gguf
import torch
import transformers

from placedc.errors import CompileError
from placedc.frontend.gguf.architectures import ROPE_FACTORS, architecture_of, config_of
from placedc.frontend.gguf.file import GgufFile
from placedc.frontend.gguf.tensors import GgufTensor, require_known_types
from placedc.frontend.gguf.tokenizer import stop_tokens_of


def model_of(file: GgufFile) -> tuple[transformers.PreTrainedModel, dict[str, GgufTensor]]:
    """The weights are by the names in the model's state_dict."""
    architecture_of(file)
    require_known_types(file)
    try:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config_of(file), dtype=torch.float32).eval()
    except CompileError:
        raise
    except Exception as error:  # transformers checks a config in many ways
        raise file.damaged(f"its settings describe no model ({' '.join(str(error).split())})") from error
    model.generation_config.eos_token_id = stop_tokens_of(file)
    return model, _weights(file, model)


def dequantized_model(file: GgufFile) -> transformers.PreTrainedModel:
    """With all its weights in memory as f32, for PyTorch to run."""
    model, weights = model_of(file)
    values = {name: torch.from_numpy(x[(slice(None),) * len(x.shape)]) for name, x in weights.items()}
    return type(model).from_pretrained(None, config=model.config, state_dict=values, dtype=torch.float32)


def _weights(file: GgufFile, model: transformers.PreTrainedModel) -> dict[str, GgufTensor]:
    architecture, config = architecture_of(file), model.config
    (kind,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == file.settings["general.architecture"])
    names, weights = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
    for key, parameter in model.named_parameters():
        name = names.get_name(key, (".weight", ".bias"))
        if name not in file.tensors:
            raise file.damaged(f"it lacks the tensor {name}")
        if (shape := file.tensors[name].shape) != parameter.shape:
            raise file.damaged(f"{name} is {list(shape)}, and its settings say {list(parameter.shape)}")
        is_rotated = architecture.interleaves and name.split(".")[-2] in ("attn_q", "attn_k")
        offset = architecture.norm_offset if name.endswith("norm.weight") else 0
        weights[key] = GgufTensor(file, name, config.head_dim if is_rotated else 0, offset)
    if unused := sorted(file.tensors.keys() - {x.name for x in weights.values()} - set(ROPE_FACTORS)):
        raise file.unsupported(f"a tensor that {type(model).__name__} has no place for, {unused[0]}")
    return weights
