"""Measurements of this plugin beside stock SGLang."""
