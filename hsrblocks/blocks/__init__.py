"""Building blocks: `nn.Module`s with shape contracts. Importing a block's module registers it."""

from hsrblocks.blocks.bottleneck import VSSMBottleneck
from hsrblocks.blocks.conformance import check_block
from hsrblocks.blocks.hfse import HFSE
from hsrblocks.blocks.hlfd import HLFD
from hsrblocks.blocks.lfse import LFSE
from hsrblocks.blocks.matching_attention import MatchingAttention
from hsrblocks.blocks.registry import BlockFactory, create_block, list_blocks, register_block
from hsrblocks.blocks.vssm import StripeVSSM
from hsrblocks.blocks.wavelets import DWT, IWT

__all__ = [
    "DWT",
    "HFSE",
    "HLFD",
    "IWT",
    "LFSE",
    "BlockFactory",
    "MatchingAttention",
    "StripeVSSM",
    "VSSMBottleneck",
    "check_block",
    "create_block",
    "list_blocks",
    "register_block",
]
