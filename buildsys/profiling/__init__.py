"""The parts of `buildsys profile`."""
