"""Weights that other libraries wrote decode as those libraries decode them."""

import importlib

import decoder
import numpy as np
import pytest
from checkpoints import UP, encode, gaussian, library_values, read_json, write_tensors
from programs import tool_json
from quantized import E4M3, MODULE, assert_values, module_parts, quantize_integers
from safetensors.numpy import load_file

from fixtures.hybrid_models import logical_tensors, write_hybrid
from fixtures.quantized_models import block_extremes, to_mlx
from fixtures.tiny_models import write_json

pytestmark = pytest.mark.slow

WEIGHT = gaussian(160, 384)


def optional(module, package):
    return pytest.importorskip(module, reason=f"needs {package}, which is too heavy for every run")


@pytest.fixture
def torch():
    return importlib.import_module("torch")


@pytest.fixture
def mx():
    return pytest.importorskip("mlx.core", reason="mlx has no build for this platform")


def save_torch(directory, parts, settings):
    from safetensors.torch import save_file

    tensors = {name: part.contiguous() for name, part in module_parts(parts).items()}
    save_file(tensors, directory / "model.safetensors")
    write_json(directory / "config.json", {"quantization_config": settings})
    return directory


def save_mlx(mx, directory, parts, settings):
    mx.save_safetensors(
        str(directory / "model.safetensors"), module_parts(parts), {"format": "mlx"}
    )
    write_json(directory / "config.json", {"quantization": settings})
    return directory


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize(("group", "dtype"), [(32, "float16"), (64, "bfloat16"), (128, "float32")])
def test_mlx_affine(mx, tmp_path, bits, group, dtype):
    weight = mx.array(gaussian(3, 40, 384)).astype(getattr(mx, dtype))
    codes, scales, biases = mx.quantize(weight, group, bits)
    expected = mx.dequantize(
        codes, scales.astype(mx.float32), biases.astype(mx.float32), group, bits
    )
    parts = {"weight": codes, "scales": scales, "biases": biases}
    source = save_mlx(mx, tmp_path, parts, {"group_size": group, "bits": bits})
    assert_values(source, {UP: np.array(expected)})


@pytest.mark.parametrize(
    ("mode", "bits", "group", "scaled"),
    [
        ("mxfp4", 4, 32, False),
        ("mxfp8", 8, 32, False),
        ("nvfp4", 4, 16, False),
        ("nvfp4", 4, 16, True),
    ],
)
def test_mlx_floats(mx, tmp_path, mode, bits, group, scaled):
    weight = mx.array(WEIGHT * 30)
    extra = {"global_scale": mx.abs(weight).max()} if scaled else {}
    codes, scales = mx.quantize(weight, mode=mode, **extra)
    expected = mx.dequantize(codes, scales, mode=mode, dtype=mx.float32, **extra)
    parts = {"weight": codes, "scales": scales} | extra
    source = save_mlx(mx, tmp_path, parts, {"group_size": group, "bits": bits, "mode": mode})
    assert_values(source, {UP: np.array(expected)})


def test_a_hybrid_that_mlx_lm_converted(mx, tmp_path):
    from mlx_lm import utils

    write_hybrid(tmp_path / "floats")
    config = read_json(tmp_path / "floats" / "config.json")
    write_json(
        tmp_path / "floats" / "config.json", {"model_type": "qwen3_5_moe", "text_config": config}
    )
    model, config = utils.load_model(tmp_path / "floats")
    model, config = utils.quantize_model(model, config, 64, 4)
    utils.save_model(tmp_path / "mlx", model)
    utils.save_config(config, tmp_path / "mlx" / "config.json")
    report = tool_json(
        "verify", tmp_path / "mlx", "--source", tmp_path / "floats", "--min-sqnr", 19
    )
    assert len(report["tensors"]) == len(library_values(tmp_path / "floats"))

    # The fixture is a checkpoint that mlx-lm would have written, and loads there.
    to_mlx(tmp_path / "floats", tmp_path / "ours")
    utils.load_model(tmp_path / "ours")
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "mlx"))
    assert {name: t.shape for name, t in ours.items()} == {
        name: t.shape for name, t in theirs.items()
    }
    for name in (name for name in ours if "norm" in name or "conv1d" in name):
        np.testing.assert_array_equal(ours[name], theirs[name])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e8m0fnu"])
def test_block_fp8_as_torch_multiplies_it(torch, tmp_path, dtype):
    codes = torch.from_numpy(gaussian(160, 300) * 3000).to(torch.float8_e4m3fn)
    scales = torch.rand(2, 3, generator=torch.manual_seed(0)).to(getattr(torch, dtype))
    expected = codes.float() * torch.kron(scales.float(), torch.ones(128, 128))[:160, :300]
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    source = save_torch(tmp_path, {"weight": codes, "weight_scale_inv": scales}, settings)
    assert_values(source, {UP: expected.numpy()})


@pytest.mark.parametrize("experts", ["single", "fused"])
def test_experts_as_transformers_loads_them(torch, tmp_path, experts):
    from transformers import AutoModelForCausalLM

    write_hybrid(tmp_path / "ours", experts=experts)
    network = AutoModelForCausalLM.from_pretrained(tmp_path / "ours", dtype=torch.float32)
    network.save_pretrained(tmp_path / "theirs")
    expected = logical_tensors({name: t.numpy() for name, t in network.state_dict().items()})
    for name in ("ours", "theirs"):
        assert_values(tmp_path / name, expected)


def test_gpt_oss_as_transformers_dequantizes_it(torch, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.manual_seed(0)
    blocks = torch.randint(256, (3, 40, 5, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(90, 140, (3, 40, 5), dtype=torch.uint8, generator=generator)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT.numpy()
    parts = {"down_proj_blocks": blocks, "down_proj_scales": scales}
    source = save_torch(tmp_path, parts, {"quant_method": "mxfp4"})
    assert_values(source, {f"{MODULE}.down_proj.weight": expected})


GROUPS = {"strategy": "group", "group_size": 128}
SCHEMES = [
    *(("pack-quantized", GROUPS | {"num_bits": bits}) for bits in (2, 4, 7, 8)),
    *(("pack-quantized", GROUPS | {"num_bits": bits, "symmetric": False}) for bits in (3, 4, 8)),
    ("pack-quantized", {"num_bits": 4, "strategy": "channel", "symmetric": False}),
    ("pack-quantized", {"num_bits": 4, "strategy": "tensor", "symmetric": False}),
    ("int-quantized", {"strategy": "channel"}),
    ("int-quantized", {"strategy": "tensor", "symmetric": False}),
    ("naive-quantized", GROUPS | {"num_bits": 4}),
    ("float-quantized", {"type": "float", "strategy": "tensor"}),
    ("float-quantized", {"type": "float", "strategy": "channel"}),
    ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [128, 128]}),
    ("mxfp8-quantized", "MXFP8"),
    ("mxfp4-pack-quantized", "MXFP4"),
    ("nvfp4-pack-quantized", "NVFP4"),
]


@pytest.mark.parametrize(("layout", "weights"), SCHEMES)
def test_compressed_tensors(torch, tmp_path, layout, weights):
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    if isinstance(weights, str):
        scheme = ct.preset_name_to_scheme(weights, ["Linear"])
    else:
        scheme = ct.QuantizationScheme(targets=["Linear"], weights=ct.QuantizationArgs(**weights))
    args, weight = scheme.weights, torch.from_numpy(WEIGHT)
    block = args.block_structure or (
        999 if args.strategy == "tensor" else 1,
        args.group_size or 999,
    )
    low, high = (
        torch.from_numpy(block_extremes(WEIGHT, block, f)) for f in (np.minimum, np.maximum)
    )
    if args.strategy == "tensor":
        low, high = low[0], high[0]
    overall = generate_gparam(weight.min(), weight.max()) if weights == "NVFP4" else None
    scale, zero = calculate_qparams(low, high, args, overall)
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    compressor = BaseCompressor.get_value_from_registry(layout)
    parts = compressor.compress(
        state | ({"weight_global_scale": overall} if overall else {}), scheme
    )

    if weights == "NVFP4":
        # Its compressor multiplies in bf16.
        codes = unpack_fp4_from_uint8(parts["weight_packed"], *WEIGHT.shape, torch.float32)
        expected = ct.dequantize(
            codes, parts["weight_scale"].float(), args=args, global_scale=overall
        )
    else:
        expected = compressor.decompress(parts, scheme)["weight"]
    config = ct.QuantizationConfig(config_groups={"group_0": scheme}, format=layout)
    source = save_torch(tmp_path, parts, config.model_dump(mode="json"))
    assert_values(source, {UP: expected.detach().float().numpy()})
    assert np.abs(expected.detach().float().numpy() - WEIGHT).mean() < np.abs(WEIGHT).mean()


@pytest.mark.parametrize("encoding", ["nvfp4", "mxfp4", "fp8:channel"])
def test_compressed_tensors_decodes_our_own_parts(torch, tmp_path, encoding):
    from compressed_tensors import quantization as ct
    from compressed_tensors.compressors import BaseCompressor

    model = encode(write_tensors(tmp_path / "source", {UP: WEIGHT}), tmp_path / "out", encoding)
    codes, scales, *rest = (
        torch.from_numpy(part.view(np.uint8).copy()).view(torch.float8_e4m3fn)
        if part.dtype == E4M3
        else torch.from_numpy(part.copy())
        for part in decoder.load_parts(model)[UP][1]
    )
    if encoding == "fp8:channel":
        layout, preset = "float-quantized", "FP8_DYNAMIC"
        parts = {"weight": codes, "weight_scale": scales[:, None]}
    else:
        layout, preset = f"{encoding}-pack-quantized", encoding.upper()
        parts = {"weight_packed": codes, "weight_scale": scales}
        parts |= {"weight_global_scale": rest[0][:1]} if rest else {}
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    theirs = BaseCompressor.get_value_from_registry(layout).decompress(parts, scheme)["weight"]
    assert_values(model, {UP: theirs.detach().float().numpy()})


def linear_on_a_grid(torch, bits, group, order):
    """A layer whose weights lie on a grid, the grid's scales and zeros, and the weights."""
    _, scales, zeros, values = quantize_integers(WEIGHT, bits, group, False)
    layer = torch.nn.Linear(*WEIGHT.shape[::-1], bias=False)
    layer.weight.data = torch.from_numpy(values[:, order])
    return (
        layer,
        torch.from_numpy(scales).float(),
        torch.from_numpy(zeros).float(),
        values[:, order],
    )


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("act_order", [False, True])
def test_gptqmodel(torch, tmp_path, bits, version, act_order):
    kernels = optional("gptqmodel.nn_modules.qlinear.torch", "GPTQModel")
    from gptqmodel import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    order = np.random.default_rng(0).permutation(384) if act_order else np.arange(384)
    layer, scales, zeros, values = linear_on_a_grid(torch, bits, 128, order)
    settings = {"bits": bits, "group_size": 128, "sym": False, "desc_act": act_order}
    packed = kernels.TorchLinear(in_features=384, out_features=160, bias=False, **settings)
    packed.pack_original(layer, scales, zeros, torch.from_numpy(order // 128).int())
    config = QuantizeConfig(format=version, **settings)
    if version == "gptq":
        convert_gptq_v2_to_v1_format_module(packed, config)
    parts = {name: getattr(packed, name) for name in ("qweight", "qzeros", "scales", "g_idx")}
    assert_values(save_torch(tmp_path, parts, config.to_dict()), {UP: values})


def test_autoawq(torch, tmp_path):
    gemm = optional("awq.modules.linear.gemm", "AutoAWQ")
    layer, scales, zeros, values = linear_on_a_grid(torch, 4, 128, np.arange(384))
    packed = gemm.WQLinear_GEMM.from_linear(layer, 4, 128, scales=scales.T, zeros=zeros.T)
    settings = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
    assert_values(save_torch(tmp_path, packed.state_dict(), settings), {UP: values})


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4"])
def test_modelopt(torch, tmp_path, kind):
    tensors = optional("modelopt.torch.quantization.qtensor", "NVIDIA's ModelOpt")
    weight = torch.from_numpy(WEIGHT)
    if kind == "nvfp4":
        packed, scale, overall = tensors.NVFP4QTensor.quantize(weight, 16)
        expected = packed.dequantize(scale=scale, double_scale=overall, block_sizes={-1: 16})
        parts = {"weight_scale": scale, "weight_scale_2": overall}
    else:
        packed, scale = tensors.MXFP4QTensor.quantize(weight, 32)
        expected = packed.dequantize(scale=scale, block_sizes={-1: 32})
        parts = {"weight_scale": scale.reshape(160, -1)}
    parts["weight"] = packed._quantized_data
    assert_values(save_torch(tmp_path, parts, {"quant_method": "modelopt"}), {UP: expected.numpy()})
