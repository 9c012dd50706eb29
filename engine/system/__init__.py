"""What the front ends and the specs need of the operating system."""
