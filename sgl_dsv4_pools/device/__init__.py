"""CUDA calls, host memory, IPC mappings, and barriers and collectives between ranks."""
