"""torch.compile, torch.export and ONNX export match eager mode."""

import pytest
import torch

import hsrblocks
from hsrblocks.blocks.registry import BLOCKS
from hsrblocks.errors import InputError
from hsrblocks.ops import scan_order
from tests.support import compute_relative_error

BUILTIN_BLOCKS = [name for name, entry in BLOCKS.items() if entry.module_class.__module__.startswith("hsrblocks.")]


def create_module_and_inputs(name):
    if name not in BLOCKS:
        return hsrblocks.create_model(name, in_chans=5, levels=2).eval(), (torch.rand(2, 5, 5, 3),)
    contract = BLOCKS[name].contract
    shapes = [(2, 12, 5, 7), (2, 36, 5, 7)][: len(contract.inputs)]
    kwargs = {"channels": 12} if "channels" in contract.argument_names else {}
    return hsrblocks.create_block(name, **kwargs).eval(), tuple(torch.randn(shape) for shape in shapes)


def flatten_outputs(outputs):
    if torch.is_tensor(outputs):
        return outputs.flatten()
    return torch.cat([torch.as_tensor(output).flatten() for output in outputs])


def compute_output_and_gradients(function, module, inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    output = flatten_outputs(function(*leaves))
    return output, flatten_outputs(torch.autograd.grad(output.sin().sum(), [*leaves, *module.parameters()]))


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "aot_eager") for name in [*BUILTIN_BLOCKS, "hsrmamba_x4"]), ("hfse", "inductor")]
)
def test_fullgraph_compile_matches_eager(name, backend):
    module, inputs = create_module_and_inputs(name)
    compiled = torch.compile(module, fullgraph=True, backend=backend)
    actual_output, actual_gradients = compute_output_and_gradients(compiled, module, inputs)
    expected_output, expected_gradients = compute_output_and_gradients(module, module, inputs)
    assert compute_relative_error(actual_output, expected_output) < 1e-5
    assert compute_relative_error(actual_gradients, expected_gradients) < 1e-4


def test_compiled_block_accepts_new_input_sizes():
    block = hsrblocks.HLFD(12)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for size in [(5, 7), (9, 6), (4, 13)]:
        x = torch.randn(2, 12, *size)
        assert compute_relative_error(compiled(x), block(x)) < 1e-5


@pytest.mark.parametrize("name", [*BUILTIN_BLOCKS, "hsrmamba_x4"])
def test_torch_export_matches_eager(name):
    module, inputs = create_module_and_inputs(name)
    exported = torch.export.export(module, inputs).module()
    new_inputs = [torch.randn_like(x) for x in inputs]
    assert compute_relative_error(flatten_outputs(exported(*new_inputs)), flatten_outputs(module(*new_inputs))) < 1e-5


@pytest.mark.parametrize("has_order", [False, True])
def test_selective_scan_operator_passes_opcheck(has_order):
    shapes = [(2, 35, 4, 6), (2, 35, 4, 6), (4, 6, 16), (2, 35, 4, 16), (2, 35, 4, 16), (4, 6), (4, 6)]
    operands = [(-torch.rand(shape)).requires_grad_() for shape in shapes]
    order = scan_order(5, 7) if has_order else None
    arguments = (*operands, order, True, "numba", True)
    assert set(torch.library.opcheck(torch.ops.hsrblocks.selective_scan.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("name", "scan_count"), [("stripe_vssm", 1), ("iwt", 0), ("hsrmamba_x4", 6)])
def test_onnx_export_matches_eager_and_rejects_other_shapes(name, scan_count, tmp_path):
    onnx = pytest.importorskip("onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    module, inputs = create_module_and_inputs(name)
    hsrblocks.export_onnx(module, inputs, tmp_path / "model.onnx")
    assert [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node].count("Scan") == scan_count
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    new_inputs = [torch.randn_like(x) for x in inputs]
    feed = {entry.name: x.numpy() for entry, x in zip(session.get_inputs(), new_inputs, strict=True)}
    assert compute_relative_error(flatten_outputs(session.run(None, feed)), flatten_outputs(module(*new_inputs))) < 1e-5
    with pytest.raises(Exception, match="invalid dimensions"):
        session.run(None, {key: x.swapaxes(2, 3).copy() for key, x in feed.items()})


def test_onnx_export_rejects_any_band_model(tmp_path):
    pytest.importorskip("onnxscript")
    with pytest.raises(InputError, match="no eigensolver; create the model with in_chans"):
        hsrblocks.export_onnx(hsrblocks.create_model("hsrmamba_x4"), torch.rand(1, 5, 4, 4), tmp_path / "model.onnx")


@pytest.mark.parametrize(("band_count", "height"), [(5, 12), (5, 36), (40, 62)])
def test_any_band_model_compiles_and_exports(band_count, height):
    model = hsrblocks.create_model("hsrmamba_lite_x2", stages=1, depth=1).eval()
    example, new_input = torch.rand(2, 1, band_count, height, 6) * torch.rand(1, 1, 1, height, 6)
    with torch.no_grad():
        for traced in (
            torch.compile(model, fullgraph=True, backend="aot_eager"),
            torch.export.export(model, (example,)).module(),
        ):
            assert compute_relative_error(traced(new_input), model(new_input)) < 1e-5
