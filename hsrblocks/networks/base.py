"""Base classes and the registry of super-resolution networks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hsrblocks.blocks.contract import Contract
from hsrblocks.blocks.registry import ModuleClass, Registry
from hsrblocks.data.degradation import Degradation
from hsrblocks.ops.bicubic import upsample_bicubic

NETWORKS = Registry("network")
# Not zero, which would give every earlier layer a zero gradient.
NEAR_BICUBIC_WEIGHT_SCALE = 0.1


def register_network(name: str) -> Callable[[ModuleClass], ModuleClass]:
    """Return a class decorator that registers a `Network` subclass as a spec `type`.

    The decorator wraps the class's `__init__` and `forward` in place, to validate the constructor arguments and the
    input shape. The constructor must take `in_chans` and `scale` first; its other arguments become spec keys.

    Args:
        name: Value of `type` that selects the network in a spec. Case-insensitive.

    Returns:
        A decorator that returns the class passed to it.

    Raises:
        InputError: On decoration, if `name` is registered to another class, or if the constructor has no `in_chans`
            or no `scale` argument.

    Examples:
        >>> import torch
        >>> from hsrblocks.networks import Network, register_network
        >>> @register_network("nearest")
        ... class NearestNeighbor(Network):
        ...     def forward(self, x):
        ...         return torch.nn.functional.interpolate(x, scale_factor=self.scale)
        >>> NearestNeighbor(in_chans=5, scale=2)(torch.rand(1, 5, 4, 6)).shape
        torch.Size([1, 5, 8, 12])
    """

    def register_class(network_class: ModuleClass) -> ModuleClass:
        NETWORKS.add(name, network_class, Contract("B in_chans H W -> B in_chans scale*H scale*W"))
        return network_class

    return register_class


def _apply_data_range(method: Callable, scales_output: bool) -> Callable:
    """Wrap a `Network` method to divide its first argument by `data_range` and, if `scales_output`, to undo that."""
    input_names = list(inspect.signature(method).parameters)[1:2]  # skips `self`

    @functools.wraps(method)
    def call_in_data_units(self: "Network", *args: Any, **kwargs: Any) -> Any:
        if not self._applies_data_range or self._normalized_view is None:
            return method(self, *args, **kwargs)
        if args:
            args = (args[0] / self.data_range, *args[1:])
        else:
            kwargs = {name: value / self.data_range if name in input_names else value for name, value in kwargs.items()}
        output = method(self._normalized_view, *args, **kwargs)
        return output * self.data_range if scales_output else output

    # torch.compile counts recompilations per code object, so each method needs its own.
    function: Any = call_in_data_units
    function.__code__ = function.__code__.replace(co_name=method.__name__)
    function.applies_data_range = True
    return function


class Network(nn.Module):
    """Base class of super-resolution networks.

    Maps a low-resolution (LR) cube (B, in_chans, H, W) to a high-resolution (HR) cube
    (B, in_chans, scale * H, scale * W). The output may be in channels-last memory format.

    Args:
        in_chans: Number of spectral bands, or `None` if the network accepts any band count.
        scale: Upsampling factor along the height and the width.

    Attributes:
        in_chans: Number of spectral bands, or `None` if the network accepts any band count.
        scale: Upsampling factor along the height and the width.
        spec: Resolved spec from which the network can be rebuilt. Empty if the class was instantiated directly.
        provenance: Recipe, data and degradation that the weights were trained with. Empty if untrained.

    Examples:
        >>> from hsrblocks import create_model
        >>> model = create_model("hsrmamba_lite_x4", in_chans=31)
        >>> model.in_chans, model.scale, model.spec["type"]
        (31, 4, 'coarse_grid')
    """

    # A second instance that shares this one's `__dict__`, and whose methods do not apply `data_range`. The methods run
    # on it, so calls between them do not normalize again, even if activation checkpointing repeats them later. It is
    # in a slot, outside `__dict__`, because it is `None` on that instance.
    __slots__ = ("_normalized_view",)
    _normalized_view: "Network | None"
    _applies_data_range = False

    num_classes = 0  # read by timm
    # If set, `detail` takes a second argument: a bias (B, conditioning_width, 1, 1) for its first feature map.
    conditioning_width: int | None = None
    is_blur_conditioned = False  # whether `forward` takes `blur` and `blur_code`

    def __init__(self, in_chans: int | None, scale: int) -> None:
        super().__init__()
        self.in_chans = in_chans
        self.scale = scale
        self.spec: dict[str, Any] = {}
        self.provenance: dict[str, Any] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("forward", "detail", "prepare"):
            method = getattr(cls, name)
            if method is not getattr(Network, name) and not hasattr(method, "applies_data_range"):
                setattr(cls, name, _apply_data_range(method, scales_output=name != "prepare"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach_normalized_view()

    def _replicate_for_data_parallel(self) -> "Network":
        replica = super()._replicate_for_data_parallel()
        replica._attach_normalized_view()
        return replica

    def _attach_normalized_view(self) -> None:
        view = object.__new__(type(self))
        # `nn.Module.__setattr__` would register the view as a submodule.
        object.__setattr__(view, "__dict__", self.__dict__)
        object.__setattr__(view, "_normalized_view", None)
        object.__setattr__(self, "_normalized_view", view)

    @property
    def footprint(self) -> int:
        """Approximate number of feature-map pixels per LR pixel, used to choose a batch size that bounds memory."""
        return self.scale**2

    def prepare(self, x: Tensor) -> tuple[Tensor, ...]:
        """Run the operations on `x` that synchronize with the host.

        `model(x, *model.prepare(x))` does not synchronize in `forward`, so a CUDA graph can capture that call.

        Args:
            x: LR cube (B, C, H, W).

        Returns:
            Additional positional arguments for `forward`. Empty if the network never synchronizes.
        """
        return ()

    def detail(self, x: Tensor) -> Tensor:
        """Predict the residual that the network adds to the bicubic upsampling of `x`.

        Args:
            x: LR cube (B, C, H, W).

        Returns:
            Residual (B, C, scale * H, scale * W).
        """
        return self(x) - upsample_bicubic(x, self.scale)

    def supports_blur(self, degradation: Degradation) -> bool:
        """Check whether the network can be told that its input was produced by `degradation`.

        Args:
            degradation: The sensor's PSF, sampling phase and noise.

        Returns:
            Whether `forward` accepts `blur=degradation`.
        """
        return False

    def get_trained_degradation(self) -> Degradation | None:
        """Read from `provenance` the single degradation that the weights were trained on.

        Returns:
            The degradation, or `None` if the weights are untrained or were trained on many degradations.
        """
        values = self.provenance.get("degradation")
        if not isinstance(values, dict) or "type" not in values:
            return None
        return Degradation.from_mapping(values, "provenance.degradation")

    def start_near_bicubic(self) -> None:
        """Scale down the initial residual, so that the untrained output is close to bicubic upsampling.

        Does nothing unless the network has a global bicubic skip connection, as a `ResidualNetwork` does.
        """

    def work_in_units_of(self, data_range: float) -> None:
        """Make `forward` and `detail` divide their input by `data_range`, and multiply their output by it.

        The layers then process normalized values, while callers pass and receive values in the units of their data.
        `prepare` receives the normalized input too, and its results reach `forward` unchanged. The methods of a
        subclass see only normalized values, also when they call each other. A later call replaces `data_range`.

        Args:
            data_range: Input value that is normalized to 1.
        """
        self.data_range = data_range
        self._applies_data_range = data_range != 1
        self._attach_normalized_view()

    def no_weight_decay(self) -> set[str]:
        """Collect the parameters that the network's blocks exclude from weight decay.

        Returns:
            Parameter names as in `named_parameters`, the format that timm's optimizer factory expects.
        """
        parameter_names = set()
        for prefix, module in self.named_modules():
            get_names = getattr(module, "no_weight_decay", None)
            if not isinstance(module, Network) and callable(get_names):
                parameter_names |= {f"{prefix}.{name}" for name in get_names()}
        return parameter_names


class ResidualNetwork(Network):
    """Base class of networks that predict a residual and add it to the bicubic upsampling of the input.

    A subclass implements `detail`, and stores its final convolution as `last`, which `start_near_bicubic` scales.

    Args:
        in_chans: Number of spectral bands.
        scale: Upsampling factor along the height and the width.

    Examples:
        >>> import torch
        >>> from hsrblocks.networks.base import ResidualNetwork
        >>> class SingleConv(ResidualNetwork):
        ...     def __init__(self, in_chans, scale):
        ...         super().__init__(in_chans, scale)
        ...         self.last = torch.nn.Conv2d(in_chans, in_chans * scale**2, 3, padding=1)
        ...     def detail(self, x):
        ...         return torch.nn.functional.pixel_shuffle(self.last(x), self.scale)
        >>> SingleConv(5, 2)(torch.rand(1, 5, 4, 6)).shape
        torch.Size([1, 5, 8, 12])
    """

    last: nn.Conv2d

    def detail(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return upsample_bicubic(x, self.scale, add=self.detail(x))

    @torch.no_grad()
    def start_near_bicubic(self) -> None:
        self.last.weight *= NEAR_BICUBIC_WEIGHT_SCALE
        if self.last.bias is not None:
            self.last.bias.zero_()
