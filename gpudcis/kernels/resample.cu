// CUDA kernels of resample.py: one thread per output pixel.

constexpr int WEIGHT_BITS = 11;

// `taps` holds the first source index and the weights of each row, and then those of each column.
extern "C" __global__ void resample_rgb(const byte* __restrict__ source, const int* __restrict__ taps, int source_width,
                                        int height, int width, int row_taps, int column_taps, byte* output) {
    const int x = get_pixel_x(), y = get_pixel_y();
    if (x >= width || y >= height) return;

    const int *first_row = taps, *row_weights = first_row + height;
    const int *first_column = row_weights + height * row_taps, *column_weights = first_column + width;
    const int half = 1 << (2 * WEIGHT_BITS - 1);
    int sum[3] = {half, half, half};
    for (int row = 0; row < row_taps; ++row) {
        const int row_weight = row_weights[y * row_taps + row];
        const unsigned char* pixel = source + 3 * ((long long)(first_row[y] + row) * source_width + first_column[x]);
        for (int column = 0; column < column_taps; ++column, pixel += 3) {
            const int weight = row_weight * column_weights[x * column_taps + column];
            for (int channel = 0; channel < 3; ++channel) sum[channel] += weight * pixel[channel];
        }
    }
    for (int channel = 0; channel < 3; ++channel) {
        const int value = sum[channel] >> (2 * WEIGHT_BITS);
        output[3 * ((long long)y * width + x) + channel] = value < 0 ? 0 : value > 255 ? 255 : value;
    }
}
