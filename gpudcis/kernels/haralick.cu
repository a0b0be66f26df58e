// CUDA kernels of haralick.py: one single-warp block per matrix, and one lane per grey level.

constexpr int FEATURE_COUNT = 14, MAX_SWEEPS = 30;
constexpr double OFF_DIAGONAL_TOLERANCE = 1e-12;

using Matrix = double[WARP_SIZE][WARP_SIZE + 1];

__device__ inline double compute_entropy_term(double probability) {
    return probability > 0 ? -probability * log2(probability) : 0;
}

// The Jacobi eigenvalue algorithm: leaves the eigenvalues of the symmetric `matrix` on its diagonal.
__device__ void diagonalise(Matrix& matrix, int level_count) {
    const int k = threadIdx.x;
    bool rotated = true;
    for (int sweep = 0; rotated && sweep < MAX_SWEEPS; ++sweep) {
        rotated = false;
        for (int p = 0; p < level_count; ++p) {
            for (int q = p + 1; q < level_count; ++q) {
                const double off_diagonal = matrix[p][q];
                if (fabs(off_diagonal) < OFF_DIAGONAL_TOLERANCE) continue;
                const double cotangent = (matrix[q][q] - matrix[p][p]) / (2 * off_diagonal);
                const double tangent = copysign(1.0, cotangent) / (fabs(cotangent) + sqrt(square(cotangent) + 1));
                const double cosine = 1 / sqrt(square(tangent) + 1), sine = tangent * cosine;
                __syncwarp();
                if (k == p) {
                    matrix[p][p] -= tangent * off_diagonal, matrix[q][q] += tangent * off_diagonal,
                        matrix[p][q] = matrix[q][p] = 0;
                } else if (k != q && k < level_count) {
                    const double first = matrix[k][p], second = matrix[k][q];
                    matrix[k][p] = matrix[p][k] = cosine * first - sine * second;
                    matrix[k][q] = matrix[q][k] = sine * first + cosine * second;
                }
                __syncwarp();
                rotated = true;
            }
        }
    }
}

__device__ double find_second_largest_magnitude(const Matrix& matrix, int level_count) {
    double largest = 0, second = 0;
    for (int k = 0; k < level_count; ++k) {
        second = fmax(second, fmin(largest, fabs(matrix[k][k])));
        largest = fmax(largest, fabs(matrix[k][k]));
    }
    return second;
}

extern "C" __global__ void compute_features(const int* __restrict__ all_counts, const int* __restrict__ selected_labels,
                                            int level_count, float* output) {
    __shared__ Matrix joint;
    __shared__ double roots[WARP_SIZE];
    const int k = threadIdx.x, row_length = k < level_count ? level_count : 0;
    const int* counts = all_counts + (long long)selected_labels[blockIdx.x] * level_count * level_count;

    long long pair_count = 0;
    for (int j = 0; j < row_length; ++j) pair_count += counts[j * level_count + k];
    const double total_pair_count = max(warp_sum(pair_count), 1ll), marginal = pair_count / total_pair_count;
    double energy = 0, entropy = 0;
    for (int j = 0; j < row_length; ++j) {
        const double probability = joint[k][j] = counts[j * level_count + k] / total_pair_count;
        energy += square(probability), entropy += compute_entropy_term(probability);
    }
    roots[k] = marginal > 0 ? sqrt(marginal) : 1;
    __syncwarp();

    // The probabilities that the levels of a pair differ by k, sum to k, and sum to k + level_count.
    double difference = 0, low_sum = 0, high_sum = 0;
    for (int j = 0; j < row_length; ++j) {
        if (j + k < level_count) difference += (k ? 2 : 1) * joint[j][j + k];
        if (j <= k) low_sum += joint[j][k - j];
        else high_sum += joint[j][k + level_count - j];
    }
    __syncwarp();
    for (int j = 0; j < row_length; ++j) joint[k][j] /= roots[k] * roots[j];
    __syncwarp();
    diagonalise(joint, level_count);

    const auto compute_variance = [&](double probability) {
        return warp_sum(probability * square(k - warp_sum(probability * k)));
    };
    const double variance = compute_variance(marginal), contrast = warp_sum(difference * k * k);
    const double sum_average = warp_sum(low_sum * k + high_sum * (k + level_count));
    const double joint_entropy = warp_sum(entropy), marginal_entropy = warp_sum(compute_entropy_term(marginal));
    const double information = fmax(2 * marginal_entropy - joint_entropy, 0.0);
    const double features[FEATURE_COUNT] = {
        warp_sum(energy),
        contrast,
        1 - contrast / fmax(2 * variance, 1e-12),
        variance,
        warp_sum(difference / (1 + k * k)),
        sum_average,
        warp_sum(low_sum * square(k - sum_average) + high_sum * square(k + level_count - sum_average)),
        warp_sum(compute_entropy_term(low_sum) + compute_entropy_term(high_sum)),
        joint_entropy,
        compute_variance(difference),
        warp_sum(compute_entropy_term(difference)),
        -information / fmax(marginal_entropy, 1e-12),
        sqrt(1 - exp(-2 * information)),
        find_second_largest_magnitude(joint, level_count),
    };
    if (k) return;
    for (int i = 0; i < FEATURE_COUNT; ++i) output[blockIdx.x * FEATURE_COUNT + i] = features[i];
}
