"""Capacity, recipes and trace replay. No torch, no SGLang."""
