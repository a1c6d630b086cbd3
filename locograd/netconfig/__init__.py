"""Networks in the JSON format of dlprimitives."""

from locograd.netconfig._config import NetConfig
from locograd.netconfig._network import Network, load

__all__ = ["NetConfig", "Network", "load"]
