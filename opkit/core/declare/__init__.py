"""What an op declares, as frozen data, and what follows from that for one call."""
