"""From the Tensor level to the Tile level: fusion, then a schedule for each group."""
