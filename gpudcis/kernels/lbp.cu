// CUDA kernels of lbp.py: one thread per pixel of each plane. Neighbours come from the L1 cache.

constexpr int LBP_CODE_COUNT = 10, WEIGHT_UNIT = 256;

extern "C" __global__ void compute_lbp(const byte* __restrict__ planes, int height, int width, int radius,
                                       int near_offset, int far_weight, byte* output) {
    const int x = get_pixel_x(), y = get_pixel_y();
    if (x >= width || y >= height) return;

    const long long start = (long long)blockIdx.z * height * width;
    const auto get_pixel = [&](int dy, int dx) -> int {
        return planes[start + (clamp(y + dy, 0, height - 1) * width + clamp(x + dx, 0, width - 1))];
    };
    const int centre = get_pixel(0, 0), near_weight = WEIGHT_UNIT - far_weight, far_offset = near_offset + 1;
    const auto compare_axial = [&](int dy, int dx) -> int { return get_pixel(dy * radius, dx * radius) >= centre; };
    const auto compare_diagonal = [&](int dy, int dx) -> int {
        const int inner = near_weight * get_pixel(dy * near_offset, dx * near_offset) +
                          far_weight * get_pixel(dy * near_offset, dx * far_offset);
        const int outer = near_weight * get_pixel(dy * far_offset, dx * near_offset) +
                          far_weight * get_pixel(dy * far_offset, dx * far_offset);
        return near_weight * inner + far_weight * outer >= centre * WEIGHT_UNIT * WEIGHT_UNIT;
    };
    const int pattern = compare_axial(0, 1) | compare_diagonal(1, 1) << 1 | compare_axial(1, 0) << 2 |
                        compare_diagonal(1, -1) << 3 | compare_axial(0, -1) << 4 | compare_diagonal(-1, -1) << 5 |
                        compare_axial(-1, 0) << 6 | compare_diagonal(-1, 1) << 7;
    const int rotated = pattern >> 1 | (pattern & 1) << 7;
    output[start + (y * width + x)] = __popc(pattern ^ rotated) <= 2 ? __popc(pattern) : LBP_CODE_COUNT - 1;
}
