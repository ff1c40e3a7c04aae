"""Python runs this at start-up, so the adaptations reach every process that SGLang spawns."""

from sgl_dsv4_pools.testing.real.adaptations import install

install()
