// CUDA kernels of circles.py: one thread per pixel.

constexpr int DIRECTION_COUNT = 8, MARGIN = 8, RADIUS_BITS = 3;
constexpr float SLOPE_UNIT = 127.0f;

extern "C" __global__ void compute_slopes(const short* blurred, const float* unit_vectors, int height, int width,
                                          float half_vote_slope, signed char* output) {
    const int x = get_pixel_x(), y = get_pixel_y();
    if (x < 1 || y < 1 || x >= width - 1 || y >= height - 1) return;

    const short* centre = blurred + y * width + x;
    const float dy = centre[width] - centre[-width], dx = centre[1] - centre[-1];
    const float scale = SLOPE_UNIT / (sqrtf(dy * dy + dx * dx) + half_vote_slope);
    const float gradient_y = dy * scale, gradient_x = dx * scale;
    const int stride = width + 2 * MARGIN, plane_size = (height + 2 * MARGIN) * stride;
    for (int k = 0; k < DIRECTION_COUNT; ++k)
        output[k * plane_size + (y + MARGIN) * stride + x + MARGIN] =
            (int)(gradient_y * unit_vectors[2 * k] + gradient_x * unit_vectors[2 * k + 1]);
}

extern "C" __global__ void accumulate_votes(const signed char* __restrict__ slopes, const int* offsets,
                                            const int* weights, int radius_count, int height, int width, int* output) {
    const int x = get_pixel_x(), y = get_pixel_y();
    if (x >= width || y >= height) return;

    const int stride = width + 2 * MARGIN, plane_size = (height + 2 * MARGIN) * stride;
    const signed char* centre = slopes + (y + MARGIN) * stride + x + MARGIN;
    int best = 0;
    for (int radius_index = 0; radius_index < radius_count; ++radius_index) {
        int total = 0;
        for (int k = 0; k < DIRECTION_COUNT; ++k, offsets += 2) {
            const int offset = offsets[0] * stride + offsets[1];
            total += centre[k * plane_size - offset] - centre[k * plane_size + offset];
        }
        const int score = total * (weights[radius_index] << RADIUS_BITS) + radius_index;
        best = max(best, score);
    }
    output[y * width + x] = best;
}

// `height` and `width` are those of the output, which has half the resolution of `scores`.
extern "C" __global__ void pool_by_size(const int* __restrict__ scores, int score_width,
                                        const byte* __restrict__ brightness, int height, int width, byte* output) {
    const int x = get_pixel_x(), y = get_pixel_y();
    if (x >= width || y >= height) return;

    for (int size = 0; size < 3; ++size) {
        int sum = 2;
        for (int corner = 0; corner < 4; ++corner) {
            const int score = scores[(2 * y + corner / 2) * score_width + 2 * x + corner % 2];
            if ((score & 6) == 2 * size) sum += brightness[score >> (10 + RADIUS_BITS)];
        }
        output[(size * height + y) * width + x] = sum >> 2;
    }
}
