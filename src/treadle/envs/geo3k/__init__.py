"""Geometry problems with diagrams."""
