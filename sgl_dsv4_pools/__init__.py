"""An SGLang plugin for the DeepSeek-V4 KV cache.

The names below are the whole Python API. Importing them needs neither torch nor SGLang.
"""

from sgl_dsv4_pools.geometry.errors import ConfigError
from sgl_dsv4_pools.geometry.layout import CacheOptions, Entry, Layout
from sgl_dsv4_pools.geometry.pages import physical_page_count

__version__ = "0.2.0"
__all__ = ["CacheOptions", "ConfigError", "Entry", "Layout", "physical_page_count"]
