"""opkit's own benchmark: other libraries as peers, the rows of whole models, and the writer of the tables in the docs.

`opkit.bench` does the timing, and never imports this.
"""
