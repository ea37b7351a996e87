"""The bundle's format, its writer and reader, and the build cache."""
