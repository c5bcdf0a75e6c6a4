// Pillow's arithmetic on the colour of one pixel.
#include "images.cuh"

// Image.convert("L"): ITU-R 601's luma, in 16-bit fixed point.
DEVICE int luma(Colour colour) { return (19595 * colour.red + 38470 * colour.green + 7471 * colour.blue + 32768) >> 16; }

// Image.blend, as ImageEnhance uses it: a factor of 0 gives `base`, and 1 gives `value`.
DEVICE int enhanced(int base, int value, float factor, bool truncates) {
    const float blended = base + __fmul_rn(factor, value - base);
    return static_cast<int>(fminf(fmaxf(truncates ? blended : blended + 0.5f, 0), 255));
}

// ImageOps.autocontrast, which stretches the levels from `darkest` to `lightest` over the whole range.
DEVICE int stretched(int level, int darkest, int lightest, bool truncates) {
    if (!truncates) return (level - darkest) * 255 / (lightest - darkest);
    const double scale = 255.0 / (lightest - darkest);
    return static_cast<int>(times(level, scale) - times(darkest, scale));
}

struct Hsv {
    int hue, saturation, value;  // each from 0 to 255
};

// Image.convert("HSV"). One step of hue is up to six of a channel, so each float and double here is as in Pillow.
DEVICE Hsv to_hsv(Colour colour) {
    const int most = max(colour.red, max(colour.green, colour.blue));
    const float chroma = most - min(colour.red, min(colour.green, colour.blue));
    if (chroma == 0) return {0, 0, most};
    const auto lack = [=](int value) { return __fdiv_rn(most - value, chroma); };
    const float sextant = colour.red == most     ? lack(colour.blue) - lack(colour.green)
                          : colour.green == most ? 2.0 + lack(colour.red) - lack(colour.blue)
                                                 : 4.0 + lack(colour.green) - lack(colour.red);
    const double turns = sextant / 6.0 + 1;
    const float hue = turns < 1 ? turns : turns - 1;
    return {static_cast<int>(times(hue, 255)), static_cast<int>(times(__fdiv_rn(chroma, most), 255)), most};
}

DEVICE Colour to_rgb(Hsv hsv) {
    const int sextant = hsv.hue * 6 / 255, high = hsv.value;
    const float within = hsv.hue * 6 / 255.0 - sextant, saturation = hsv.saturation / 255.0;
    const auto dimmed = [=](double share) { return static_cast<int>(times(high, 1 - share) + 0.5); };
    const int low = dimmed(saturation), falling = dimmed(__fmul_rn(saturation, within));
    const int rising = dimmed(times(saturation, 1.0 - within));
    // Red's course round the colour wheel. Green follows it two sextants later, and blue four.
    return colour_of([=](int channel) {
        const int phase = (sextant + 6 - 2 * channel) % 6;
        return phase == 1 ? falling : phase == 4 ? rising : phase == 2 || phase == 3 ? low : high;
    });
}
