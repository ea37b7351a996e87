"""Stand-ins for the vendors' drivers, which run a bundle's own kernel sources on the host."""
