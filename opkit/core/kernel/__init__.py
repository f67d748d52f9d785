"""What the launch planners share: the ABI, geometry, and recorded launches."""
