"""Real architectures, as each exporter writes them, through `init`, `build` and `verify`."""
