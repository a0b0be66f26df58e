// CUDA implementation of trees.py: one warp per row. Each lane descends one tree, and then sums one output.

struct alignas(16) Node {
    float threshold;
    int feature, first_child, missing_child;
};

extern "C" __global__ void sum_leaf_values(const int* __restrict__ nodes, const double* __restrict__ values,
                                           const int* __restrict__ roots, const float* __restrict__ features,
                                           int tree_count, int output_count, int row_count, int feature_count,
                                           double* sums) {
    const int row = get_warp_index(), lane = threadIdx.x;
    if (row >= row_count) return;

    double sum = 0;
    for (int first_tree = 0; first_tree < tree_count; first_tree += WARP_SIZE) {
        int index = roots[min(first_tree + lane, tree_count - 1)];
        for (int parent = -1; index != parent;) {
            const Node node = reinterpret_cast<const Node*>(nodes)[parent = index];
            const float value = features[(long long)row * feature_count + node.feature];
            index = node.first_child + (value != value ? node.missing_child : value > node.threshold);
        }
        for (int tree = 0; tree < min(WARP_SIZE, tree_count - first_tree); ++tree) {
            const long long leaf = __shfl_sync(FULL_WARP_MASK, index, tree);
            if (lane < output_count) sum += values[leaf * output_count + lane];
        }
    }
    if (lane < output_count) sums[(long long)row * output_count + lane] = sum;
}
