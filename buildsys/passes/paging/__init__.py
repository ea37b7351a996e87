"""Turns a decoder into one step of the generation engine: many sequences, on a paged KV cache."""
