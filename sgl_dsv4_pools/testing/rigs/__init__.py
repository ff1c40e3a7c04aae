"""SGLang's real parts without a model or a scheduler, for tests and benchmarks."""
