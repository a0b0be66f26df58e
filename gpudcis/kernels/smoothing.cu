// CUDA kernels of smoothing.py.

constexpr int TAP_BITS = 10, BLUR_BITS = 6, MAX_RADIUS = 24, TILE_SIZE = 32;
constexpr int PADDED_SIZE = TILE_SIZE + 2 * MAX_RADIUS;

// Blurs the block's tile vertically, then horizontally, in shared memory. `filter` is a row of _pack_filters.
template <typename Store>
__device__ void blur_tile(const byte* plane, int height, int width, const int* filter, Store store) {
    __shared__ byte pixels[PADDED_SIZE][PADDED_SIZE];
    __shared__ int columns[TILE_SIZE][PADDED_SIZE], taps[MAX_RADIUS + 1];
    const int radius = filter[0], side = TILE_SIZE + 2 * radius, top = blockIdx.y * TILE_SIZE,
              left = blockIdx.x * TILE_SIZE;
    const int lane = threadIdx.x, thread = threadIdx.y * WARP_SIZE + lane;

    if (thread <= radius) taps[thread] = filter[1 + thread];
    for (int row = threadIdx.y; row < side; row += WARPS_PER_BLOCK) {
        const byte* line = plane + (long long)clamp(top - radius + row, 0, height - 1) * width;
        for (int x = lane; x < side; x += WARP_SIZE) pixels[row][x] = line[clamp(left - radius + x, 0, width - 1)];
    }
    __syncthreads();

    // A flat loop keeps all lanes busy for any radius.
    for (int i = thread; i < TILE_SIZE * side; i += WARPS_PER_BLOCK * WARP_SIZE) {
        const int y = i / side + radius, x = i % side;
        int sum = taps[0] * pixels[y][x];
        for (int offset = 1; offset <= radius; ++offset)
            sum += taps[offset] * (pixels[y - offset][x] + pixels[y + offset][x]);
        columns[y - radius][x] = sum;
    }
    __syncthreads();

    constexpr int shift = 2 * TAP_BITS - BLUR_BITS;
    for (int row = threadIdx.y; row < TILE_SIZE && top + row < height && left + lane < width; row += WARPS_PER_BLOCK) {
        const int* middle = &columns[row][lane + radius];
        int sum = taps[0] * middle[0] + (1 << (shift - 1));
        for (int offset = 1; offset <= radius; ++offset) sum += taps[offset] * (middle[-offset] + middle[offset]);
        store(((long long)blockIdx.z * height + top + row) * width + left + lane, sum >> shift);
    }
}

// Blurs one plane with filter blockIdx.z.
extern "C" __global__ void blur_multiscale(const byte* __restrict__ plane, int height, int width,
                                           const int* __restrict__ filters, short* output) {
    const int* filter = filters + blockIdx.z * (MAX_RADIUS + 2);
    blur_tile(plane, height, width, filter, [&](long long index, int value) { output[index] = value; });
}

// Blurs plane blockIdx.z with one filter.
extern "C" __global__ void blur_to_uint8(const byte* __restrict__ planes, int height, int width,
                                         const int* __restrict__ filter, byte* output) {
    blur_tile(planes + (long long)blockIdx.z * height * width, height, width, filter,
              [&](long long index, int value) { output[index] = (value + (1 << (BLUR_BITS - 1))) >> BLUR_BITS; });
}

extern "C" __global__ void halve_resolution(const byte* __restrict__ planes, int height, int width, byte* output) {
    const int x = get_pixel_x(), y = get_pixel_y();
    if (x >= width / 2 || y >= height / 2) return;

    const byte* corner = planes + ((long long)blockIdx.z * height + 2 * y) * width + 2 * x;
    const int sum = corner[0] + corner[1] + corner[width] + corner[width + 1];
    output[((long long)blockIdx.z * (height / 2) + y) * (width / 2) + x] = (sum + 2) >> 2;
}
