"""Atropos's protocols and library, over the same store, sessions and engines as the rest."""
