"""Every setting and its default, as frozen pydantic models. Nothing here imports more than pydantic."""
