// CUDA kernels of slic.py: one warp per cell. An iteration reads the previous iteration's sums and accumulates its
// own, so it takes one launch. The sums are integers, so the order of the atomic additions does not matter.

constexpr int SUBPIXEL_SCALE = 4, CANDIDATE_COUNT = 9, UNASSIGNED = 0x7fffffff;
constexpr int Y = 3, X = 4, SIZE = 5, ZONE = 6, SUM_COUNT = 6, FIELD_COUNT = 7;

struct Cell {
    int columns, rows, row, column, top, left, width, pixel_count;

    __device__ Cell(int cell_index, int image_height, int image_width, int step) {
        columns = (image_width + step - 1) / step, rows = (image_height + step - 1) / step;
        row = cell_index / columns, column = cell_index % columns, top = row * step, left = column * step;
        width = min(step, image_width - left), pixel_count = width * min(step, image_height - top);
    }

    // Returns -1 outside the grid.
    __device__ int get_neighbour(int candidate) const {
        const int y = row + candidate / 3 - 1, x = column + candidate % 3 - 1;
        return y >= 0 && y < rows && x >= 0 && x < columns ? y * columns + x : -1;
    }
};

__device__ inline int compute_rounded_mean(const int* sums, int field) {
    return ((unsigned)sums[field] + sums[SIZE] / 2) / (unsigned)max(sums[SIZE], 1);
}

extern "C" __global__ void seed_centres(const byte* __restrict__ planes, const int* __restrict__ zones, int height,
                                        int width, int step, int* centres, int* sums) {
    const int cell_index = get_warp_index(), lane = threadIdx.x, plane_size = height * width;
    const Cell cell(cell_index, height, width, step);
    if (cell.row >= cell.rows) return;

    // The key is (distance, pixel index), so the minimum is the first of the most central pixels.
    constexpr long long NO_PIXEL = 1ll << 62;
    long long nearest = NO_PIXEL;
    for (int i = lane; i < cell.pixel_count; i += WARP_SIZE) {
        const int y = i / cell.width, x = i % cell.width, pixel_index = (cell.top + y) * width + cell.left + x;
        const long long distance = square(2 * y + 1 - step) + square(2 * x + 1 - step);
        if (zones[pixel_index] >= 0) nearest = min(nearest, distance << 32 | pixel_index);
    }
    for (int offset = WARP_SIZE / 2; offset; offset /= 2)
        nearest = min(nearest, __shfl_xor_sync(FULL_WARP_MASK, nearest, offset));
    const int zone = nearest == NO_PIXEL ? -1 : zones[(int)nearest];
    if (lane == 0) centres[cell_index * FIELD_COUNT + ZONE] = zone;
    if (zone < 0) return;

    unsigned partial_sums[SUM_COUNT] = {};
    for (int i = lane; i < cell.pixel_count; i += WARP_SIZE) {
        const int y = cell.top + i / cell.width, x = cell.left + i % cell.width, pixel_index = y * width + x;
        if (zones[pixel_index] != zone) continue;
        for (int channel = 0; channel < 3; ++channel)
            partial_sums[channel] += planes[channel * plane_size + pixel_index];
        partial_sums[Y] += SUBPIXEL_SCALE * y, partial_sums[X] += SUBPIXEL_SCALE * x, ++partial_sums[SIZE];
    }
    for (int field = 0; field < SUM_COUNT; ++field) {
        const unsigned total = warp_sum(partial_sums[field]);
        if (lane == 0) sums[cell_index * SUM_COUNT + field] = total;
    }
}

extern "C" __global__ void assign_pixels(const byte* __restrict__ planes, const int* __restrict__ zones, int height,
                                         int width, int step, float weight, const int* __restrict__ centres,
                                         const int* __restrict__ previous_sums, int* sums, int* labels) {
    __shared__ float block_means[WARPS_PER_BLOCK][CANDIDATE_COUNT][SIZE];
    __shared__ int block_zones[WARPS_PER_BLOCK][CANDIDATE_COUNT],
        block_sums[WARPS_PER_BLOCK][CANDIDATE_COUNT][SUM_COUNT];
    auto& means = block_means[threadIdx.y];
    auto& centre_zones = block_zones[threadIdx.y];
    auto& partial_sums = block_sums[threadIdx.y];
    const int lane = threadIdx.x, plane_size = height * width;
    const Cell cell(get_warp_index(), height, width, step);
    if (cell.row >= cell.rows) return;

    for (int i = lane; i < CANDIDATE_COUNT * SUM_COUNT; i += WARP_SIZE) {
        const int candidate = i / SUM_COUNT, field = i % SUM_COUNT, other = cell.get_neighbour(candidate);
        const bool is_present = other >= 0 && previous_sums[other * SUM_COUNT + SIZE];
        partial_sums[candidate][field] = 0;
        if (field == SIZE) centre_zones[candidate] = is_present ? centres[other * FIELD_COUNT + ZONE] : -2;
        else means[candidate][field] = is_present ? compute_rounded_mean(previous_sums + other * SUM_COUNT, field) : 0;
    }
    __syncwarp();

    for (int i = lane; i < cell.pixel_count; i += WARP_SIZE) {
        const int y = cell.top + i / cell.width, x = cell.left + i % cell.width, pixel_index = y * width + x,
                  zone = zones[pixel_index];
        const int pixel[SUM_COUNT] = {planes[pixel_index],
                                      planes[plane_size + pixel_index],
                                      planes[2 * plane_size + pixel_index],
                                      SUBPIXEL_SCALE * y,
                                      SUBPIXEL_SCALE * x,
                                      1};
        int best = UNASSIGNED;
        for (int candidate = 0; candidate < CANDIDATE_COUNT; ++candidate) {
            if (centre_zones[candidate] != zone) continue;
            const auto square_error = [&](int field) { return square(pixel[field] - means[candidate][field]); };
            const float colour =
                (float)(SUBPIXEL_SCALE * SUBPIXEL_SCALE) * (square_error(0) + square_error(1) + square_error(2));
            best = min(best, (int)(colour + weight * (square_error(Y) + square_error(X))) * 16 + candidate);
        }
        labels[pixel_index] = best == UNASSIGNED ? -1 : cell.get_neighbour(best & 15);
        if (best == UNASSIGNED) continue;
        for (int field = 0; field < SUM_COUNT; ++field) atomicAdd(&partial_sums[best & 15][field], pixel[field]);
    }
    __syncwarp();

    for (int i = lane; i < CANDIDATE_COUNT * SUM_COUNT; i += WARP_SIZE) {
        const int candidate = i / SUM_COUNT, field = i % SUM_COUNT;
        if (partial_sums[candidate][SIZE])
            atomicAdd(sums + cell.get_neighbour(candidate) * SUM_COUNT + field, partial_sums[candidate][field]);
    }
}

extern "C" __global__ void update_centres(const int* __restrict__ sums, int cell_count, int* centres) {
    const int cell = get_thread_index() / SUM_COUNT, field = get_thread_index() % SUM_COUNT;
    if (cell >= cell_count) return;

    centres[cell * FIELD_COUNT + field] =
        field == SIZE ? sums[cell * SUM_COUNT + SIZE] : compute_rounded_mean(sums + cell * SUM_COUNT, field);
}
