// CUDA kernels of filter_bank.py: one thread per label pixel, which reads its patch once for all 17 filters.

constexpr int STRIDE = 8, ORIENTATION_COUNT = 8, FILTER_COUNT = 2 * ORIENTATION_COUNT + 1, RADIUS = 5,
              SIDE = 2 * RADIUS + 1;
constexpr int WEIGHT_BITS = 14;
constexpr float GABOR_GAIN = 32;

extern "C" __global__ void apply_filters(const byte* __restrict__ grey, int height, int width, int level,
                                         const int* __restrict__ labels, int rows, int columns,
                                         const int* __restrict__ all_weights, int with_gabor, byte* gabor,
                                         byte* laplacian) {
    __shared__ int weights[SIDE * SIDE * FILTER_COUNT];
    for (int i = threadIdx.y * WARP_SIZE + threadIdx.x; i < SIDE * SIDE * FILTER_COUNT;
         i += WARPS_PER_BLOCK * WARP_SIZE)
        weights[i] = all_weights[i];
    __syncthreads();

    const int column = get_pixel_x(), row = get_pixel_y(), index = row * columns + column;
    if (column >= columns || row >= rows || labels[index] < 0) return;

    const int top = ((row * STRIDE + STRIDE / 2) >> level) - RADIUS;
    const int left = ((column * STRIDE + STRIDE / 2) >> level) - RADIUS;
    int sums[FILTER_COUNT] = {};
    for (int dy = 0; dy < SIDE; ++dy) {
        const byte* line = grey + (long long)clamp(top + dy, 0, height - 1) * width;
        for (int dx = 0; dx < SIDE; ++dx) {
            const int value = line[clamp(left + dx, 0, width - 1)];
            for (int filter = 0; filter < FILTER_COUNT; ++filter)
                sums[filter] += value * weights[(dy * SIDE + dx) * FILTER_COUNT + filter];
        }
    }
    laplacian[index] = clamp(128 + ((sums[FILTER_COUNT - 1] + (1 << (WEIGHT_BITS - 1))) >> WEIGHT_BITS), 0, 255);
    if (!with_gabor) return;
#pragma unroll
    for (int k = 0; k < ORIENTATION_COUNT; ++k) {
        const float root = sqrtf(sqrtf(square((float)sums[k]) + square((float)sums[k + ORIENTATION_COUNT])));
        gabor[k * rows * columns + index] = to_byte(root * (GABOR_GAIN / (1 << WEIGHT_BITS / 2)));
    }
}
