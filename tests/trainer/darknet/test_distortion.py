"""Darknet's training images, against its formulas."""

import colorsys
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import map_coordinates

from kilonet.darknet.recipe.crops import Distortion, recoloured
from kilonet.graph.rng import uniforms

PIXELS = np.random.default_rng(0).integers(0, 256, (23, 37, 3), np.uint8)


@given(st.integers(0, 2**63))
def test_each_pixel_comes_from_darknets_coordinates(key):
    found = Distortion((12, 16, 3), 10, 30, angle=20, aspect=0.75)(Image.fromarray(PIXELS), key)
    mirror, _, _, _, stretch, side, turn, across, down = uniforms(key, 9)
    aspect = (1 - 0.25 * (2 * stretch % 1)) ** (1 if stretch < 0.5 else -1)
    zoom, angle = (10 + int(21 * side)) / min(23, 37 * aspect), math.radians(20) * (2 * turn - 1)
    dx, dy = (2 * across - 1) * (37 * zoom / aspect - 16) / 2, (2 * down - 1) * (23 * zoom - 12) / 2
    y, x = np.mgrid[:12, :16]
    source = ((x - 8 + dx) * aspect / zoom + 1j * (y - 6 + dy) / zoom) * np.exp(1j * angle) + 18.5 + 11.5j
    expected = np.dstack([map_coordinates(PIXELS[..., c] * 1.0, [source.imag, source.real], order=1) for c in range(3)])
    # In the half pixel round the edge, Darknet fades to black and Pillow does not.
    inside = (abs(source.real - 18) <= 18) & (abs(source.imag - 11) <= 11)
    outside = (abs(source.real - 18) > 19) | (abs(source.imag - 11) > 12)
    difference = abs(found[:, :: -1 if mirror < 0.5 else 1] - expected)
    assert inside.any() and difference[inside | outside].max() < 1.01


@given(st.floats(-0.5, 0.5), st.floats(0.5, 2), st.floats(0.5, 2))
def test_colours_follow_hsv_and_are_clamped_last(turns, saturation, exposure):
    pixels = np.concatenate([PIXELS[:1], [[[0, 0, 0], [9, 9, 9], [255, 255, 0]]]], axis=1).astype(np.uint8)
    hsv = [colorsys.rgb_to_hsv(*pixel / 255) for pixel in pixels[0]]
    expected = [colorsys.hsv_to_rgb((h + turns) % 1, s * saturation, v * exposure) for h, s, v in hsv]
    np.testing.assert_allclose(
        recoloured(pixels, turns, saturation, exposure)[0], 255 * np.clip(expected, 0, 1), 0, 0.51
    )


@pytest.mark.parametrize("channels", [1, 3])
def test_exposure_reaches_its_bound_both_ways(channels):
    crop, grey = Distortion((2, 2, channels), 400, 400, exposure=0.5), Image.new("RGB", (400, 400), (100,) * 3)
    values = np.array([crop(grey, key).max() for key in range(400)])
    assert crop(grey, 0).shape == (2, 2, channels)
    assert 50 <= values[values > 0].min() < 54 and 190 < values.max() <= 200 and 0.4 < (values > 100).mean() < 0.6
