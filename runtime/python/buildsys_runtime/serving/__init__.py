"""One ASGI application for every kind of bundle, by itself or in Ray's replicas. It needs the `serve` extra."""
