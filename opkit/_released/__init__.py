"""Code that only op folders of earlier releases use. `_moved.py` gives it its released paths."""
