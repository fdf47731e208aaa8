"""Register the zoo models with timm, so that `timm.create_model` and `timm.list_models` find them."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from hsrblocks.errors import InputError
from hsrblocks.models.checkpoint import CHECKPOINT_FILENAME, load_model
from hsrblocks.models.factory import create_model
from hsrblocks.models.zoo import get_zoo_models
from hsrblocks.networks import Network

# timm's register_model reads this attribute, by name, from the module that defines the entry point.
default_cfgs: dict[str, dict[str, Any]] = {}


def _make_entry_point(name: str) -> Callable[..., Network]:
    def create_timm_model(
        pretrained: bool = False,
        pretrained_cfg: Any = None,
        pretrained_cfg_overlay: dict[str, Any] | None = None,
        cache_dir: str | None = None,
        num_classes: int = 0,
        **overrides: Any,
    ) -> Network:
        if num_classes:
            raise InputError(f"{name} has no classifier, so num_classes must be 0, got {num_classes!r}")
        if isinstance(pretrained_cfg, str):
            raise InputError(f"{name} has no pretrained tags, got {pretrained_cfg!r}")
        if hasattr(pretrained_cfg, "to_dict"):
            pretrained_cfg = pretrained_cfg.to_dict()
        config: Any = default_cfgs[name] | (pretrained_cfg or {}) | (pretrained_cfg_overlay or {})

        if pretrained and (config.get("url") or config.get("state_dict")):
            raise InputError(
                f"{name} loads weights from `file` or `hf_hub_id`, not from `url` or `state_dict`; "
                "download the checkpoint and call load_model"
            )
        if pretrained and config.get("hf_hub_id"):
            config["file"] = _download_checkpoint(config["hf_hub_id"], cache_dir)
        if pretrained and config["file"] != default_cfgs[name]["file"]:
            model = _load_custom_checkpoint(config["file"], **overrides)
        else:
            model = create_model(name, pretrained, **overrides)
        model.pretrained_cfg = config | {"architecture": name}
        model.default_cfg = model.pretrained_cfg
        return model

    create_timm_model.__name__ = name
    return create_timm_model


def _download_checkpoint(hf_hub_id: str, cache_dir: str | None) -> str:
    from huggingface_hub import hf_hub_download

    repository, _, revision = hf_hub_id.partition("@")
    return hf_hub_download(repository, CHECKPOINT_FILENAME, revision=revision or None, cache_dir=cache_dir)


def _load_custom_checkpoint(path: str, /, in_chans: int | None = None, **overrides: Any) -> Network:
    model = load_model(path, **overrides)
    if in_chans is not None and model.in_chans not in (None, in_chans):
        raise InputError(f"{path}: the weights are for {model.in_chans} bands, got in_chans={in_chans}")
    return model


# Registration is deferred until timm is imported, because importing it here would double the CLI's startup time.
@wrapt.when_imported("timm")
def _register_zoo_models(timm: ModuleType) -> None:
    for name, zoo_model in get_zoo_models().items():
        default_cfgs[name] = {
            "file": None if zoo_model.checkpoint_path is None else str(zoo_model.checkpoint_path),
            "input_size": (8, 16, 16),
            "num_classes": 0,
            "first_conv": None,
            "classifier": None,
            "mean": (0.0,),
            "std": (1.0,),
            "license": "mit",
        }
        timm.models.register_model(_make_entry_point(name))
