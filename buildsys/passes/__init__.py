"""Functions from IR and options to IR. `order.py` lists them."""
