"""The torch operations of a host function, as the steps of a Plan."""
