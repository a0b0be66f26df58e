// CUDA kernels of nucleus_finder.py.

constexpr int RADIUS_BITS = 3, RADIUS_MASK = (1 << RADIUS_BITS) - 1;

extern "C" __global__ void mask_peaks(const int* __restrict__ scores, int height, int width, int min_score,
                                      const int* __restrict__ zones, int zone_width, int upsample_factor,
                                      byte* output) {
    const int x = get_pixel_x(), y = get_pixel_y(), index = y * width + x;
    if (x >= width || y >= height) return;

    bool is_peak = x > 0 && y > 0 && x < width - 1 && y < height - 1 && scores[index] >= min_score;
    for (int dy = -1; is_peak && dy <= 1; ++dy)
        for (int dx = -1; dx <= 1; ++dx) is_peak &= scores[index + dy * width + dx] <= scores[index];
    output[index] = is_peak && zones[y / upsample_factor * zone_width + x / upsample_factor] >= 0;
}

extern "C" __global__ void suppress_overlaps(const int* __restrict__ scores, int width, const long long* __restrict__ y,
                                             const long long* __restrict__ x, int count,
                                             const int* __restrict__ neighbours, int neighbour_count,
                                             const long long* __restrict__ min_squared_distance, int radius_count,
                                             byte* output) {
    const int peak = get_thread_index();
    if (peak >= count) return;

    const int score = scores[y[peak] * width + x[peak]];
    bool is_suppressed = false;
    for (int k = 0; k < neighbour_count; ++k) {
        const int neighbour = neighbours[peak * neighbour_count + k],
                  neighbour_score = scores[y[neighbour] * width + x[neighbour]];
        const long long squared_distance = square(y[neighbour] - y[peak]) + square(x[neighbour] - x[peak]);
        const bool is_outscored = neighbour_score + (neighbour < peak) > score;
        is_suppressed |=
            is_outscored &&
            squared_distance <
                min_squared_distance[(neighbour_score & RADIUS_MASK) * radius_count + (score & RADIUS_MASK)];
    }
    output[peak] = !is_suppressed;
}

extern "C" __global__ void unpack_peaks(const int* __restrict__ scores, int width,
                                        const long long* __restrict__ flat_indices, int count, double max_score,
                                        long long* y, long long* x, int* radius_index, double* score) {
    const int nucleus = get_thread_index();
    if (nucleus >= count) return;

    const int index = flat_indices[nucleus];
    y[nucleus] = index / width, x[nucleus] = index % width;
    radius_index[nucleus] = scores[index] & RADIUS_MASK, score[nucleus] = scores[index] / max_score;
}
