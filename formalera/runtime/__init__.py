"""What every command shares: errors, files, worker processes and stored results."""
