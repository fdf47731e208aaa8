"""Export blocks and models to ONNX."""

import copy
import os
from pathlib import Path

import torch
from torch import Tensor, nn

from hsrblocks.errors import InputError, import_optional
from hsrblocks.networks import SpectralSubspace
from hsrblocks.ops import scan_backend
from hsrblocks.paths import write_atomically


def export_onnx(module: nn.Module, example: Tensor | tuple[Tensor, ...], path: str | os.PathLike) -> None:
    """Export a block or a fixed-band model as one float32 ONNX file, with each selective scan as a `Scan` operator.

    The graph has static shapes, because the scan orders and the padding of odd sizes depend on the input shape. A
    runtime rejects inputs whose shape differs from that of `example`.

    Args:
        module: A block, or a model created with `in_chans`. A copy is exported in eval mode.
        example: An input of shape (B, C, H, W), or a tuple of inputs for a module that takes several.
        path: The output file. An existing file is replaced atomically.

    Raises:
        InputError: If `module` contains an any-band model, which needs an eigensolver that ONNX lacks.
        ShapeError: If `example` violates the module's shape contract.
        UnavailableError: If the `onnx` extra is not installed.

    Examples:
        >>> from pathlib import Path
        >>> import torch
        >>> from hsrblocks import DWT, export_onnx
        >>> export_onnx(DWT(), torch.rand(1, 4, 8, 8), "dwt.onnx")
        >>> Path("dwt.onnx").is_file()
        True
    """
    import_optional("onnxscript", "onnx")
    from hsrblocks.ops.scan.onnx_scan import TRANSLATIONS

    if any(isinstance(submodule, SpectralSubspace) for submodule in module.modules()):
        raise InputError("cannot export an any-band model, as ONNX has no eigensolver; create the model with in_chans")
    examples = (example,) if isinstance(example, Tensor) else example
    inputs = tuple(tensor.to("cpu", torch.float32) for tensor in examples)
    module = copy.deepcopy(module).to("cpu", torch.float32).eval()
    with torch.no_grad(), scan_backend("numba"):
        module(*inputs)  # An invalid example raises the module's own error here, instead of the exporter's.
        program = torch.onnx.export(module, inputs, dynamo=True, custom_translation_table=TRANSLATIONS, verbose=False)
    assert program is not None
    with write_atomically(Path(path).expanduser()) as temporary_path:
        program.save(temporary_path, external_data=False)
