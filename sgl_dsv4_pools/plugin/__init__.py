"""The entry point, the flags, the hooks, and what differs between SGLang's releases."""
