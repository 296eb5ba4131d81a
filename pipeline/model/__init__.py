"""Building models, running them on packed sequences, and exporting them."""
