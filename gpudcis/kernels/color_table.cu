// The CUDA implementation of color_table.py, with one thread per pixel.

constexpr int GRID_STEP = 3, GRID_SIDE = 255 / GRID_STEP + 2;
constexpr int RED_STRIDE = GRID_SIDE * GRID_SIDE, GREEN_STRIDE = GRID_SIDE, DIAGONAL = RED_STRIDE + GREEN_STRIDE + 1;

extern "C" __global__ void apply_color_table(const byte* rgb, const int* table, int pixel_count, byte* output) {
    const long long pixel = get_thread_index();
    if (pixel >= pixel_count) return;

    const int red = rgb[3 * pixel], green = rgb[3 * pixel + 1], blue = rgb[3 * pixel + 2];
    const int origin = red / GRID_STEP * RED_STRIDE + green / GRID_STEP * GREEN_STRIDE + blue / GRID_STEP;
    const int red_key = (red % GRID_STEP) << 16 | RED_STRIDE, green_key = (green % GRID_STEP) << 16 | GREEN_STRIDE;
    const int blue_key = (blue % GRID_STEP) << 16 | 1;
    const int high_key = max(max(red_key, green_key), blue_key), low_key = min(min(red_key, green_key), blue_key);
    const int high = high_key >> 16, low = low_key >> 16;
    const int middle = (red_key + green_key + blue_key - high_key - low_key) >> 16;
    const int total = (GRID_STEP - high) * table[origin] + (high - middle) * table[origin + (high_key & 0xffff)] +
                      (middle - low) * table[origin + DIAGONAL - (low_key & 0xffff)] + low * table[origin + DIAGONAL];
    const bool is_fill = origin + high == 0 || (red & green & blue) == 255;
    for (int channel = 0; channel < 3; ++channel) {
        output[3 * pixel + channel] = is_fill ? red : ((total >> 10 * channel & 1023) + 1) / GRID_STEP;
    }
}
