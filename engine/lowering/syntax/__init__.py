"""Walks a kernel's syntax tree."""
