// CUDA kernel of focus.py.

constexpr int FINEST_ROW_STEP = 4;

// Returns pixel (y, x) of a level: the sum of 2^level × 2^level green values.
__device__ int sum_green(const byte* rgb, int width, int level, int y, int x) {
    const byte* corner = rgb + 3 * (((long long)y * width + x) << level) + 1;
    int sum = 0;
    for (int row = 0; row < 1 << level; ++row)
        for (int column = 0; column < 1 << level; ++column) sum += corner[3 * (row * width + column)];
    return sum;
}

// One warp per cell; blockIdx.y is the level. No pyramid is stored, so that one launch computes all levels.
extern "C" __global__ void sum_laplacian_squares(const byte* __restrict__ rgb, int height, int width, int row_count,
                                                 int column_count, long long* sums) {
    const int cell = get_warp_index(), level = blockIdx.y;
    if (cell >= row_count * column_count) return;

    const int row = cell / column_count, column = cell % column_count, row_step = level ? 1 : FINEST_ROW_STEP;
    const int level_height = height >> level, level_width = width >> level;
    const int top = row * level_height / row_count, left = column * level_width / column_count;
    const int cell_height = max((row + 1) * level_height / row_count - top, 1);
    const int cell_width = max((column + 1) * level_width / column_count - left, 1);
    const int count = level_height && level_width ? (cell_height + row_step - 1) / row_step * cell_width : 0;

    long long total = 0;
    for (int i = threadIdx.x; i < count; i += WARP_SIZE) {
        const int y = top + i / cell_width * row_step, x = left + i % cell_width;
        const long long laplacian = sum_green(rgb, width, level, max(y - 1, 0), x) +
                                    sum_green(rgb, width, level, min(y + 1, level_height - 1), x) +
                                    sum_green(rgb, width, level, y, max(x - 1, 0)) +
                                    sum_green(rgb, width, level, y, min(x + 1, level_width - 1)) -
                                    4 * sum_green(rgb, width, level, y, x);
        total += laplacian * laplacian;
    }
    total = warp_sum(total);
    if (threadIdx.x == 0) {
        long long* output = sums + 2 * (level * row_count * column_count + cell);
        output[0] = total;
        output[1] = count;
    }
}
