"""SGLang's own V4 class as the judge: real kernels, streams and graphs, on a GPU."""
