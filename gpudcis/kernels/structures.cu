// CUDA kernels of structures.py: one thread per pixel. Operations are in the CPU order, so rounding is identical.

constexpr int BLUR_BITS = 6;

extern "C" __global__ void compute_planes(const byte* __restrict__ nuclear, const byte* __restrict__ density,
                                          const short* __restrict__ scale_space, int height, int width, byte* shapes,
                                          byte* gradients, byte* blurred) {
    const int x = get_pixel_x(), y = get_pixel_y(), index = y * width + x;
    if (x >= width || y >= height) return;

    const long long plane_size = (long long)height * width;
    const auto get_offset_index = [&](int dy, int dx) {
        return clamp(y + dy, 0, height - 1) * width + clamp(x + dx, 0, width - 1);
    };
    const auto get_level = [&](long long position) { return scale_space[position] / (float)(1 << BLUR_BITS); };
    const auto get_blurred = [&](int dy, int dx) { return get_level(get_offset_index(dy, dx)); };
    const auto write_plane = [&](byte* output, int plane_index, float value) {
        output[plane_index * plane_size + index] = to_byte(value + 0.5f);
    };
    const auto write_gradients = [&](int first, float dy, float dx) {
        const float magnitude = sqrtf(dx * dx + dy * dy + 0.25f);
        write_plane(gradients, first, magnitude);
        write_plane(gradients, first + 1, 128 + (dx * dx - dy * dy) / magnitude);
        write_plane(gradients, first + 2, 128 + 2 * dx * dy / magnitude);
    };

    const float levels[4] = {(float)nuclear[index], get_level(index), get_level(plane_size + index),
                             get_level(2 * plane_size + index)};
    write_plane(shapes, 0, levels[0]);
    for (int i = 0; i < 3; ++i) write_plane(shapes, 1 + i, 128 + 2 * (levels[i] - levels[i + 1]));

    const float yy = get_blurred(1, 0) + get_blurred(-1, 0) - 2 * levels[1],
                xx = get_blurred(0, 1) + get_blurred(0, -1) - 2 * levels[1];
    const float xy = (get_blurred(1, 1) + get_blurred(-1, -1) - get_blurred(1, -1) - get_blurred(-1, 1)) / 2;
    const float anisotropy = sqrtf(square(xx - yy) + square(xy));
    write_plane(shapes, 4, -6 * (xx + yy + anisotropy));
    write_plane(shapes, 5, 6 * anisotropy);

    write_gradients(0, get_blurred(1, 0) - get_blurred(-1, 0), get_blurred(0, 1) - get_blurred(0, -1));
    write_gradients(3, density[get_offset_index(1, 0)] - density[get_offset_index(-1, 0)],
                    density[get_offset_index(0, 1)] - density[get_offset_index(0, -1)]);
    blurred[index] = scale_space[index] >> BLUR_BITS;
}
