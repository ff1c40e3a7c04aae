"""SGLang's own V4 class as a test model: real kernels, streams and graphs, on a GPU."""
