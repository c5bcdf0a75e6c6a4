// Bundles of narrow groups. Neighbouring groups of a convolution run as one wider group, whose weights are block
// diagonal. A tile is then as wide as a dense convolution's, and every load and store is of whole Vecs.
#include "common.cuh"

// Bundled weights are [filter][tap][the bundle's channel], for whole bundles. The source's are [filter][tap][channel].
struct Bundles {
    int filters;  // of the source
    FastDivmod taps, bundle_channels, bundle_filters, group_filters;
    int group_channels;

    // Returns the offset in the source of a bundled weight, or -1 if that lies off the diagonal.
    DEVICE int source_of(int element) const {
        const auto [line, bundle_channel] = bundle_channels.divmod(element);
        const int filter = taps.divmod(line).quotient;
        const int group = group_filters.divmod(bundle_filters.divmod(filter).remainder).quotient;
        const int channel = bundle_channel - group * group_channels;
        return filter < filters && channel >= 0 && channel < group_channels ? line * group_channels + channel : -1;
    }
};
