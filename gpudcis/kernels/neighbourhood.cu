// CUDA kernels of neighbourhood.py: one thread per output value.

constexpr int NEIGHBOUR_COUNT = 8;

extern "C" __global__ void find_neighbours(const int* __restrict__ selected_labels, int label_count, int columns,
                                           int distance, int* output) {
    const int index = get_thread_index(), own_index = index % label_count, neighbour = index / label_count;
    if (neighbour >= NEIGHBOUR_COUNT) return;

    const int position = neighbour + (neighbour >= NEIGHBOUR_COUNT / 2);  // In the 3 x 3 window.
    const int column = selected_labels[own_index] % columns + (position % 3 - 1) * distance;
    const int label = (selected_labels[own_index] / columns + (position / 3 - 1) * distance) * columns + column;
    int low = 0, high = label_count - 1;
    while (low < high) {
        const int middle = (low + high) / 2;
        if (selected_labels[middle] < label) low = middle + 1;
        else high = middle;
    }
    output[index] = column >= 0 && column < columns && selected_labels[low] == label ? low : own_index;
}

extern "C" __global__ void compute_mean(const float* __restrict__ values, int label_count, int width,
                                        const int* __restrict__ neighbour_indices, float* output) {
    const int index = get_thread_index(), row = index / width, column = index % width;
    if (row >= label_count) return;

    float sum = 0;
    for (int neighbour = 0; neighbour < NEIGHBOUR_COUNT; ++neighbour)
        sum += values[neighbour_indices[neighbour * label_count + row] * width + column];
    output[index] = sum / NEIGHBOUR_COUNT;
}

extern "C" __global__ void compute_std(const float* __restrict__ values, int label_count, int width,
                                       const int* __restrict__ neighbour_indices, const float* __restrict__ mean,
                                       float* output) {
    const int index = get_thread_index(), row = index / width, column = index % width;
    if (row >= label_count) return;

    float sum = 0;
    for (int neighbour = 0; neighbour < NEIGHBOUR_COUNT; ++neighbour)
        sum += square(values[neighbour_indices[neighbour * label_count + row] * width + column] - mean[index]);
    output[index] = sqrtf(sum / NEIGHBOUR_COUNT);
}
