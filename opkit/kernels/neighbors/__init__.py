"""The Python half of the headers in <opkit/neighbors/>."""
