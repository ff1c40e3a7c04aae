"""The prefill-to-decode handoff: write planning and staging, once for both backends."""
