"""What a bundle with a `task` does with text. The C library knows only token ids."""
