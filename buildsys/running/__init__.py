"""Runs a bundle on samples, for the commands that check, time and tune it."""
