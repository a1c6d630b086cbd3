"""Networks in the JSON format of dlprimitives. `NetConfig` writes a description, and `load` makes a module of one."""

from locograd.netconfig._config import NetConfig
from locograd.netconfig._network import Network, load

__all__ = ["NetConfig", "Network", "load"]
