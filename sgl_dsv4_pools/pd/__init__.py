"""One request's way from prefill to decode. Start at `request.py`."""
