"""Backend for mamba-ssm's CUDA kernel. As in mamba-ssm, the last state is not differentiable."""

from einops import rearrange
from torch import Tensor

from hsrblocks.ops.scan.derivatives import reject_second_derivatives
from hsrblocks.ops.scan.inputs import ScanInputs


def get_installation_error() -> str | None:
    """Return the reason why mamba-ssm's CUDA kernel cannot be imported, or None if it can."""
    try:
        import mamba_ssm.ops.selective_scan_interface  # noqa: F401
        import selective_scan_cuda  # noqa: F401
    except ImportError as error:
        return (
            f"mamba-ssm with its CUDA kernel is not installed ({error}). The 'mamba' extra alone does not provide the "
            "kernel, which does not build against torch 2.14. With a CUDA build of torch 2.9 or 2.10 and nvcc, run: "
            "MAMBA_KEEP_CUDA_BUILD=TRUE pip install --no-build-isolation mamba-ssm"
        )
    return None


def compute_scan(inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    u, delta, A, B, C, D, bias, _, softplus = inputs.apply_order()
    dtype = delta.dtype
    output, last_state = selective_scan_fn(
        u=rearrange(u.to(dtype), "b l g d -> b (g d) l").contiguous(),
        delta=rearrange(delta, "b l g d -> b (g d) l").contiguous(),
        A=A.flatten(0, 1).float(),
        B=rearrange(B.to(dtype), "b l g n -> b g n l").contiguous(),
        C=rearrange(C.to(dtype), "b l g n -> b g n l").contiguous(),
        D=D.flatten(0, 1).float(),
        delta_bias=bias.flatten(0, 1).float(),
        delta_softplus=softplus,
        return_last_state=True,
    )
    reject_second_derivatives("mamba_ssm", output)
    output = rearrange(output, "b (g d) l -> b l g d", g=len(A)).to(u.dtype)
    return inputs.restore_order(output), last_state.detach().unflatten(1, D.shape)
