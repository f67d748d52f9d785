"""What several ops share. It is all public, so your own ops may import it too."""
