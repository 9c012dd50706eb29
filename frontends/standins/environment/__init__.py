"""What host code can ask of the device, of torch's modes and of the process."""
