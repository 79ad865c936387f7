"""Has vLLM build each model and load its weights, on a machine without a GPU.

vLLM is told that it has a GPU of some compute capability, so it chooses its schemes and kernels as
it would there. Its own model code then takes every tensor, into host memory. Nothing is run.
This needs vLLM's own Python, and CUDA's stub of libcuda.so.1 on LD_LIBRARY_PATH."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import vllm.platforms
from safetensors.torch import load_file
from vllm.platforms.cuda import NonNvmlCudaPlatform
from vllm.platforms.interface import DeviceCapability


def _pretend(capability: int) -> None:
    answers = {
        "get_device_capability": DeviceCapability(*divmod(capability, 10)),
        "get_device_name": "NVIDIA",
        "get_device_total_memory": 80 << 30,
        "num_compute_units": 128,
    }
    for name, answer in answers.items():
        setattr(NonNvmlCudaPlatform, name, staticmethod(lambda *_, it=answer, **__: it))
    NonNvmlCudaPlatform.device_type = "cpu"
    vllm.platforms.current_platform = NonNvmlCudaPlatform()


def _build(model: Path, meeting: Path) -> Any:
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    arguments = EngineArgs(str(model), enforce_eager=True, attention_backend="TRITON_ATTN")
    config = arguments.create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        distributed.init_distributed_environment(1, 0, meeting.as_uri(), 0, "gloo")
        distributed.destroy_model_parallel()  # a mixture needs other groups
        distributed.initialize_model_parallel()
        return initialize_model(config)


def _required(network: Any) -> Iterator[str]:
    """The cache's scales have defaults, and some parameters only hold a place."""
    for path, module in network.named_modules():
        has_exact_inputs = getattr(getattr(module, "quant_method", None), "use_a16", False)
        for name, parameter in module.named_parameters(recurse=False):
            is_unused = has_exact_inputs and name.endswith("input_global_scale")
            if parameter.numel() and not path.endswith(".attn") and not is_unused:
                yield f"{path}.{name}"


def _report(model: Path, meeting: Path) -> bool:
    network = _build(model, meeting)
    tensors = [item for path in model.glob("*.safetensors") for item in load_file(path).items()]
    loaded = network.load_weights(tensors)
    unfilled = {name for name in _required(network) if name not in loaded}
    methods = {getattr(m, "scheme", getattr(m, "quant_method", None)) for m in network.modules()}
    names = {type(method).__name__ for method in methods}
    schemes = sorted(n.removeprefix("CompressedTensors") for n in names if "Compressed" in n)
    scales = sum(name.endswith(("k_scale", "v_scale")) for name in loaded)
    outcome = f"lacks {sorted(unfilled)[:3]}" if unfilled else f"took {len(tensors)} tensors"
    print(f"{model.name}: {outcome}, {scales} of them for the cache; {', '.join(schemes)}")
    return not unfilled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--capability", type=int, default=100, help="that of a B200")
    settings = parser.parse_args()
    _pretend(settings.capability)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        accepted = [_report(model, Path(scratch) / "meeting") for model in settings.models]
    sys.exit(not all(accepted))


if __name__ == "__main__":
    main()
