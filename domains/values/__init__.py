"""Abstract domains: what is known of the value of each register."""
