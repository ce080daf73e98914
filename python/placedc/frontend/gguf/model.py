"""A GGUF file as a transformers model on the meta device, and the weights that go with it."""

import torch
import transformers

from placedc.errors import CompileError
from placedc.frontend.gguf.architectures import ROPE_FACTORS, config_of
from placedc.frontend.gguf.tokenizer import stop_tokens_of
from placedc.plan.gguf.file import GgufFile
from placedc.plan.gguf.tensors import GgufTensors
from placedc.plan.lazy_array import LazyArray


def model_of(file: GgufFile) -> tuple[transformers.PreTrainedModel, dict[str, LazyArray]]:
    """The weights are by the names of the model's parameters."""
    tensors = GgufTensors(file)
    try:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config_of(file), dtype=torch.float32).eval()
    except CompileError:
        raise
    except Exception as error:  # transformers checks a config in many ways
        raise file.damaged(f"its settings describe no model ({' '.join(str(error).split())})") from error
    model.generation_config.eos_token_id = stop_tokens_of(file)
    shapes = {key: tuple(parameter.shape) for key, parameter in model.named_parameters()}
    for key, shape in shapes.items():
        if key not in tensors:
            raise file.damaged(f"it lacks the tensor {tensors.name_in_file(key)}")
        if tensors[key].shape != shape:
            raise file.damaged(f"{tensors[key].name} is {list(tensors[key].shape)}, and its settings say {list(shape)}")
    if unused := set(tensors).difference(map(tensors.name_in_file, shapes), ROPE_FACTORS):
        raise file.unsupported(f"a tensor that {type(model).__name__} has no place for, {min(unused)}")
    return model, {key: tensors[key] for key in shapes}
