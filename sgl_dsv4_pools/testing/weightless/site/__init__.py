"""Goes on a test server's PYTHONPATH, for its `sitecustomize`."""
