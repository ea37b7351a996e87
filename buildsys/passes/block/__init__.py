"""From the Tile level to the Block level."""
