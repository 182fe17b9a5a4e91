"""What every layer uses: argument checks, and keeping users' text plain."""
