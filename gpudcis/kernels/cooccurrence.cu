// CUDA kernels of cooccurrence.py: one thread per first pixel of a pair.

extern "C" __global__ void count_pairs(const byte* __restrict__ image, int height, int width,
                                       const int* __restrict__ labels, int label_width, int shift,
                                       const int* __restrict__ offsets, int offset_count, int level_count,
                                       int* counts) {
    const int x = get_pixel_x(), y = get_pixel_y();
    if (x >= width || y >= height) return;
    const int label = labels[(y >> shift) * label_width + (x >> shift)];
    if (label < 0) return;

    int* pair_counts = counts + ((long long)label * level_count + image[y * width + x]) * level_count;
    for (int k = 0; k < offset_count; ++k) {
        const int other_y = y + offsets[2 * k], other_x = x + offsets[2 * k + 1];
        if (other_y < 0 || other_y >= height || other_x < 0 || other_x >= width) continue;
        if (labels[(other_y >> shift) * label_width + (other_x >> shift)] != label) continue;
        atomicAdd(pair_counts + image[other_y * width + other_x], 1);
    }
}
