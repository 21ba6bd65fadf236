"""Tensix arithmetic, computed in torch."""
