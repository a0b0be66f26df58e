// CUDA kernels of stain_classes.py: one thread per output pixel.

constexpr int EOSIN = 1, HAEMATOXYLIN = 2, BIN_BITS = 3, BIN_COUNT = 256 >> BIN_BITS;

extern "C" __global__ void classify_stain(const byte* __restrict__ planes, int height, int width,
                                          const byte* __restrict__ table, int stride, byte* output) {
    const int column = get_pixel_x(), row = get_pixel_y();
    if (column >= width / stride || row >= height / stride) return;

    const long long plane_size = (long long)height * width;
    const byte* centre = planes + (long long)(row * stride + stride / 2) * width + column * stride + stride / 2;
    int stained_count = 0, haematoxylin_count = 0;
    for (int dy = -2; dy <= 2; ++dy) {
        for (int dx = -2; dx <= 2; ++dx) {
            const auto get_bin = [&](int channel) {
                return centre[channel * plane_size + dy * width + dx] >> BIN_BITS;
            };
            const int stain_class = table[(get_bin(0) * BIN_COUNT + get_bin(1)) * BIN_COUNT + get_bin(2)];
            stained_count += stain_class >= EOSIN, haematoxylin_count += stain_class >= HAEMATOXYLIN;
        }
    }
    output[row * (width / stride) + column] = (stained_count >= 13) + (haematoxylin_count >= 13);
}
