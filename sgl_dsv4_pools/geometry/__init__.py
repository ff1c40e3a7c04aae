"""The arithmetic of the V4 cache. No torch, no SGLang."""
