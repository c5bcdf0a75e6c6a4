"""Decodes, crops, augments and draws images. This is the only package that imports Pillow."""
