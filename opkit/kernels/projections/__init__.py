"""What the ops share that project a normalised input, or sum a weight's gradient over tokens."""
