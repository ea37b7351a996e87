"""The commands that need no compiler. The `buildsys` package has them too, and adds to some."""
