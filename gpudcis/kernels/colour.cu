// CUDA kernels of colour.py.

constexpr int GAIN_BITS = 16, GAIN_CELL_BITS = 4;
constexpr float CHROMA_SCALE = 160, CHROMA_DAMPING = 12, ROOT_3 = 1.7320508075688772, THIRD = 1.0 / 3;

extern "C" __global__ void convert_to_hsd(const byte* __restrict__ rgb, int height, int width,
                                          const int* __restrict__ table, const int* __restrict__ gains, int gain_rows,
                                          int gain_columns, byte* planes) {
    const int x = get_pixel_x(), y = get_pixel_y();
    if (x >= width || y >= height) return;

    const long long index = (long long)y * width + x, plane_size = (long long)height * width;
    const int gain_row = min(y >> GAIN_CELL_BITS, gain_rows - 1);
    const int cell = gain_row * gain_columns + min(x >> GAIN_CELL_BITS, gain_columns - 1);
    const auto get_density = [&](int channel) -> float {
        const int raw_density = table[256 * channel + rgb[3 * index + channel]];
        return (raw_density * gains[3 * cell + channel] + (1 << (GAIN_BITS - 1))) >> GAIN_BITS;
    };
    const float r = get_density(0), g = get_density(1), b = get_density(2), total = r + g + b;
    const float chroma_factor = CHROMA_SCALE / (total + CHROMA_DAMPING);
    planes[index] = to_byte((r + r - g - b) * chroma_factor + 128.5f);
    planes[index + plane_size] = to_byte((g - b) * ROOT_3 * chroma_factor + 128.5f);
    planes[index + 2 * plane_size] = to_byte(total * THIRD + 0.5f);
    planes[index + 3 * plane_size] = to_byte(r);
}

extern "C" __global__ void mask_background(const byte* __restrict__ rgb, int pixel_count, const int* __restrict__ table,
                                           int sum_limit, int channel_limit, byte* output) {
    const long long index = get_thread_index();
    if (index >= pixel_count) return;

    const int red = table[rgb[3 * index]], green = table[256 + rgb[3 * index + 1]],
              blue = table[512 + rgb[3 * index + 2]];
    output[index] = red + green + blue < sum_limit && max(red, max(green, blue)) < channel_limit;
}

extern "C" __global__ void accumulate_histograms(const byte* __restrict__ rgb, const byte* __restrict__ skip_mask,
                                                 int height, int width, const int* __restrict__ cell_of_row,
                                                 const int* __restrict__ cell_of_column, int* counts) {
    const int x = get_pixel_x(), y = get_pixel_y();
    const long long index = (long long)y * width + x;
    if (x >= width || y >= height || skip_mask[index]) return;

    int* cell = counts + 3 * 256 * (cell_of_row[y] + cell_of_column[x]);
    for (int channel = 0; channel < 3; ++channel) atomicAdd(cell + 256 * channel + rgb[3 * index + channel], 1);
}
