"""Times a bundle: one run at a time, or under the load of many clients."""
