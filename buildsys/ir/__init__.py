"""The four levels of IR, the types and expressions they share, and the records that describe a target."""
