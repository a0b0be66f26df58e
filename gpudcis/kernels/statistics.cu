// CUDA kernels of statistics.py: one warp per superpixel and plane, with a histogram in shared memory.

constexpr int BIN_COUNT = 256, BINS_PER_LANE = BIN_COUNT / WARP_SIZE;
constexpr int MIN = 0, MAX = 1, SUM = 2, MEAN = 3, STD = 4, Q1 = 5, STATISTIC_COUNT = 8;

// Padded after every 32 bins, so that lanes that each read eight consecutive bins use different banks.
struct Histogram {
    int bins[BIN_COUNT + BINS_PER_LANE];

    __device__ int& operator[](int value) { return bins[value + value / WARP_SIZE]; }
};

// A superpixel lies within the 3 x 3 cells around its seed cell. `height` and `width` are those of `labels`.
__device__ void count_values(Histogram& counts, int bin_count, const int* labels, int height, int width, int step,
                             int label, const byte* planes, int upsample_factor) {
    const int lane = threadIdx.x, columns = (width + step - 1) / step, row = label / columns, column = label % columns;
    const int top = max(row - 1, 0) * step, left = max(column - 1, 0) * step;
    const int window_width = min((column + 2) * step, width) - left,
              window_size = window_width * (min((row + 2) * step, height) - top);
    const int pitch = width * upsample_factor;
    const byte* plane = planes + (long long)blockIdx.y * height * upsample_factor * pitch;

    for (int value = lane; value < bin_count; value += WARP_SIZE) counts[value] = 0;
    __syncwarp();
    for (int first = 0; first < window_size; first += WARP_SIZE) {
        const int y = top + (first + lane) / window_width, x = left + (first + lane) % window_width;
        const int corner = (y * pitch + x) * upsample_factor;
        const bool is_member = first + lane < window_size && labels[y * width + x] == label;
        if (upsample_factor * upsample_factor < WARP_SIZE) {
            for (int dy = 0; is_member && dy < upsample_factor; ++dy)
                for (int dx = 0; dx < upsample_factor; ++dx) atomicAdd(&counts[plane[corner + dy * pitch + dx]], 1);
            continue;
        }
        // One label pixel covers at least a warp of plane pixels, so the warp reads them cooperatively.
        for (unsigned members = __ballot_sync(FULL_WARP_MASK, is_member); members; members &= members - 1) {
            const byte* pixels = plane + __shfl_sync(FULL_WARP_MASK, corner, __ffs(members) - 1);
            for (int i = lane; i < upsample_factor * upsample_factor; i += WARP_SIZE)
                atomicAdd(&counts[pixels[i / upsample_factor * pitch + i % upsample_factor]], 1);
        }
    }
    __syncwarp();
}

extern "C" __global__ void compute_statistics(const int* __restrict__ labels, int height, int width, int step,
                                              const int* __restrict__ selected_labels, int label_count,
                                              const byte* __restrict__ planes, int upsample_factor, float* output) {
    __shared__ Histogram histograms[WARPS_PER_BLOCK];
    Histogram& counts = histograms[threadIdx.y];
    const int item = get_warp_index(), lane = threadIdx.x, first = lane * BINS_PER_LANE;
    if (item >= label_count) return;
    count_values(counts, BIN_COUNT, labels, height, width, step, selected_labels[item], planes, upsample_factor);

    int lane_count = 0;
    long long total = 0, squares = 0;
    for (int value = first; value < first + BINS_PER_LANE; ++value) {
        lane_count += counts[value];
        total += (long long)counts[value] * value;
        squares += (long long)counts[value] * (value * value);
    }
    total = warp_sum(total), squares = warp_sum(squares);
    int cumulative_count = lane_count;
    for (int offset = 1; offset < WARP_SIZE; offset *= 2) {
        const int previous_count = __shfl_up_sync(FULL_WARP_MASK, cumulative_count, offset);
        if (lane >= offset) cumulative_count += previous_count;
    }
    const int size = __shfl_sync(FULL_WARP_MASK, cumulative_count, WARP_SIZE - 1);

    float* item_output = output + ((long long)item * gridDim.y + blockIdx.y) * STATISTIC_COUNT;
    // Only the lane whose bins contain the pixel of 1-based `rank` writes.
    const auto write_ranked = [&](int statistic, int rank) {
        int running_count = cumulative_count - lane_count, value = first - 1;
        if (rank <= running_count || rank > cumulative_count) return;
        while (running_count < rank) running_count += counts[++value];
        item_output[statistic] = value;
    };
    write_ranked(MIN, 1);
    write_ranked(MAX, size);
    for (int quartile = 1; quartile < 4; ++quartile) write_ranked(Q1 + quartile - 1, (quartile * size + 3) / 4);
    if (lane == 0) {
        item_output[SUM] = total;
        item_output[MEAN] = (double)total / size;
        item_output[STD] = sqrt((double)(squares * size - total * total)) / size;
    }
}

extern "C" __global__ void compute_histograms(const int* __restrict__ labels, int height, int width, int step,
                                              const int* __restrict__ selected_labels, int label_count,
                                              const byte* __restrict__ planes, int upsample_factor, int code_count,
                                              float* output) {
    __shared__ Histogram histograms[WARPS_PER_BLOCK];
    Histogram& counts = histograms[threadIdx.y];
    const int item = get_warp_index(), lane = threadIdx.x;
    if (item >= label_count) return;
    count_values(counts, code_count, labels, height, width, step, selected_labels[item], planes, upsample_factor);

    int lane_count = 0;
    for (int code = lane; code < code_count; code += WARP_SIZE) lane_count += counts[code];
    const float size = warp_sum(lane_count);
    float* item_output = output + ((long long)item * gridDim.y + blockIdx.y) * code_count;
    for (int code = lane; code < code_count; code += WARP_SIZE) item_output[code] = counts[code] / size;
}
