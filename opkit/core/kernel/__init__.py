"""What the launch planners share: the ABI, the geometry of launches, and their base class."""
