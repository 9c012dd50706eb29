"""What every stand-in uses: the record of a call, its questions, and the device profiles."""
