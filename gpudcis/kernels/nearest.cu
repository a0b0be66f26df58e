// CUDA kernels of nearest.py.

// `point_grid` is padded by `radius` on every side; `width` includes the padding.
extern "C" __global__ void index_points(const long long* __restrict__ y, const long long* __restrict__ x,
                                        int point_count, int width, int radius, int* point_grid) {
    const int point = get_thread_index();
    if (point < point_count) point_grid[(y[point] + radius) * width + x[point] + radius] = point;
}

// One warp per point, which tests 32 offsets at a time.
extern "C" __global__ void find_nearest(const long long* __restrict__ y, const long long* __restrict__ x,
                                        int point_count, int width, int radius, const int* __restrict__ point_grid,
                                        const int* __restrict__ offsets, int offset_count, int neighbour_count,
                                        int* output) {
    const int point = get_warp_index(), lane = threadIdx.x;
    if (point >= point_count) return;

    const int* centre = point_grid + (y[point] + radius) * width + x[point] + radius;
    int* neighbours = output + (long long)point * neighbour_count;
    int found_count = 0;
    for (int i = lane; i - lane < offset_count && found_count < neighbour_count; i += WARP_SIZE) {
        const int other = i < offset_count ? centre[offsets[2 * i] * width + offsets[2 * i + 1]] : -1;
        const unsigned hits = __ballot_sync(FULL_WARP_MASK, other >= 0);
        const int rank = found_count + __popc(hits & ((1u << lane) - 1));
        if (other >= 0 && rank < neighbour_count) neighbours[rank] = other;
        found_count += __popc(hits);
    }
    for (int rank = found_count + lane; rank < neighbour_count; rank += WARP_SIZE) neighbours[rank] = point;
}
