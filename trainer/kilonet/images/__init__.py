"""Decoding, cropping and drawing images: the home of Pillow."""
