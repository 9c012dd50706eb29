"""The kernel launches of a host function, as the steps of a Plan."""
