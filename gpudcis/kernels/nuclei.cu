// CUDA kernels of nuclei.py: one thread per nucleus.

constexpr int RAY_COUNT = 16, SAMPLE_COUNT = 14, SAMPLES_PER_RADIUS = 7, RADIUS_COUNT = 6, NEIGHBOUR_COUNT = 6,
              SEARCH_RADIUS_PX = 26;
constexpr int BLUR_BITS = 6, CX = 0, DENSITY = 2;

// The order of NUCLEUS_FEATURE_NAMES. measure_morphometry writes the features before NEAREST, and the long axis.
enum {
    SCORE,
    RADIUS,
    CIRCLE_RADIUS,
    ELONGATION,
    IRREGULARITY,
    DARKNESS,
    CONTRAST,
    CHROMATIN,
    CLEARING,
    EDGE,
    HUE,
    CYTOPLASM_DENSITY,
    CYTOPLASM_HUE,
    NEAREST,
    SPACING,
    SPACING_SPREAD,
    CROWDING,
    ALIGNMENT,
    SIZE_SPREAD,
    DARKNESS_SPREAD,
    LOCAL_RADIUS,
    FEATURE_COUNT
};
enum { AXIS_COSINE = NEAREST, AXIS_SINE, MORPHOMETRY_COUNT };

extern "C" __global__ void measure_morphometry(const byte* __restrict__ hsd, const short* __restrict__ blurred,
                                               int height, int width, const long long* __restrict__ ys,
                                               const long long* __restrict__ xs, const int* __restrict__ radius_indices,
                                               const double* __restrict__ scores, int count,
                                               const int* __restrict__ offsets, const int* __restrict__ edge_prior,
                                               const double* __restrict__ circle_radii,
                                               const double* __restrict__ second_harmonic, double* output) {
    const int nucleus = get_thread_index();
    if (nucleus >= count) return;
    const int y = 2 * ys[nucleus], x = 2 * xs[nucleus], radius_index = radius_indices[nucleus];
    const long long plane_size = (long long)height * width;
    const auto get_index = [&](int ray, int sample) {
        const int* offset =
            offsets + (radius_index * RAY_COUNT + ray) * SAMPLE_COUNT + clamp(sample, 0, SAMPLE_COUNT - 1);
        return clamp(y + offset[0], 0, height - 1) * width +
               clamp(x + offset[RADIUS_COUNT * RAY_COUNT * SAMPLE_COUNT], 0, width - 1);
    };
    const auto get_value = [&](int ray, int sample) { return blurred[get_index(ray, sample)] >> BLUR_BITS; };

    unsigned long long steepest = 0;  // Four bits per ray, packed so that they stay in a register.
    for (int ray = 0; ray < RAY_COUNT; ++ray) {
        int best = 0, best_drop = 0;
        for (int sample = 1; sample < SAMPLE_COUNT - 1; ++sample) {
            const int drop =
                (blurred[get_index(ray, sample - 1)] - blurred[get_index(ray, sample + 1)]) * edge_prior[sample - 1];
            if (!best || drop > best_drop) best = sample, best_drop = drop;
        }
        steepest |= (unsigned long long)best << 4 * ray;
    }
    const auto get_steepest = [&](int ray) -> int { return steepest >> 4 * ((ray + RAY_COUNT) % RAY_COUNT) & 15; };

    int edges = 0, edge_squares = 0, total_weight = 0, dark = 0, dark_squares = 0;
    int outside = 0, rim = 0, centre = 0, slope = 0, hue = 0, outside_density = 0, outside_hue = 0;
    double cosines = 0, sines = 0;
    for (int ray = 0; ray < RAY_COUNT; ++ray) {
        const int previous_edge = get_steepest(ray - 1), next_edge = get_steepest(ray + 1);
        const int edge = clamp(get_steepest(ray), min(previous_edge, next_edge), max(previous_edge, next_edge));
        edges += edge, edge_squares += square(edge), cosines += edge * second_harmonic[ray],
            sines += edge * second_harmonic[RAY_COUNT + ray];
        for (int sample = 0; sample < edge; ++sample) {
            const int weight = 2 * sample + 1, density = get_value(ray, sample);
            total_weight += weight, dark += weight * density, dark_squares += weight * square(density);
        }
        outside += get_value(ray, edge + 3), rim += get_value(ray, edge - 2);
        centre += get_value(ray, 0) + get_value(ray, 1) + get_value(ray, 2),
            slope += get_value(ray, edge - 1) - get_value(ray, edge + 1);
        hue += hsd[CX * plane_size + get_index(ray, 2)];
        outside_density += hsd[DENSITY * plane_size + get_index(ray, edge + 3)],
            outside_hue += hsd[CX * plane_size + get_index(ray, edge + 3)];
    }

    const auto average_rays = [](double total) { return total / RAY_COUNT; };
    const double mean_edge = average_rays(edges) + 0.5, axis_cosine = 2 * average_rays(cosines) / mean_edge,
                 axis_sine = 2 * average_rays(sines) / mean_edge;
    const double elongation = hypot(axis_cosine, axis_sine), darkness = (double)dark / total_weight,
                 normaliser = darkness + 10;
    const double edge_variance = average_rays(edge_squares) - square(average_rays(edges));
    double* morphometry = output + (long long)nucleus * MORPHOMETRY_COUNT;
    morphometry[SCORE] = scores[nucleus];
    morphometry[RADIUS] = mean_edge * circle_radii[radius_index] / SAMPLES_PER_RADIUS;
    morphometry[CIRCLE_RADIUS] = circle_radii[radius_index];
    morphometry[ELONGATION] = elongation;
    morphometry[IRREGULARITY] = sqrt(fmax(edge_variance / square(mean_edge) - square(elongation) / 2, 1e-4));
    morphometry[DARKNESS] = darkness;
    morphometry[CONTRAST] = (darkness - average_rays(outside)) / normaliser;
    morphometry[CHROMATIN] = sqrt(fmax((double)dark_squares / total_weight - square(darkness), 0.0)) / normaliser;
    morphometry[CLEARING] = (average_rays(rim) - centre / (3.0 * RAY_COUNT)) / normaliser;
    morphometry[EDGE] = average_rays(slope) / normaliser;
    morphometry[HUE] = average_rays(hue);
    morphometry[CYTOPLASM_DENSITY] = average_rays(outside_density);
    morphometry[CYTOPLASM_HUE] = average_rays(outside_hue);
    morphometry[AXIS_COSINE] = axis_cosine;
    morphometry[AXIS_SINE] = axis_sine;
}

template <typename Getter>
__device__ double compute_mean(int count, Getter get_value) {
    double sum = 0;
    for (int i = 0; i < count; ++i) sum += get_value(i);
    return sum / count;
}

template <typename Getter>
__device__ double compute_std(int count, Getter get_value) {
    const double mean = compute_mean(count, get_value);
    return sqrt(compute_mean(count, [&](int i) { return square(get_value(i) - mean); }));
}

extern "C" __global__ void measure_arrangement(const double* __restrict__ morphometry, const long long* __restrict__ y,
                                               const long long* __restrict__ x, int count,
                                               const int* __restrict__ neighbour_indices, float* output) {
    const int nucleus = get_thread_index();
    if (nucleus >= count) return;

    constexpr int GROUP_SIZE = 1 + NEIGHBOUR_COUNT;
    const int* neighbours = neighbour_indices + (long long)nucleus * NEIGHBOUR_COUNT;
    const auto get_distance = [&](int i) -> double {
        const double squared = square(y[neighbours[i]] - y[nucleus]) + square(x[neighbours[i]] - x[nucleus]);
        return squared ? sqrt(squared) : SEARCH_RADIUS_PX;
    };
    const auto select_feature = [&](int feature) {
        return [=](int i) {
            return morphometry[(long long)(i ? neighbours[i - 1] : nucleus) * MORPHOMETRY_COUNT + feature];
        };
    };
    const auto compute_group_mean = [&](int feature) { return compute_mean(GROUP_SIZE, select_feature(feature)); };
    const auto get_weight = [&](int i) { return square(square(select_feature(SCORE)(i))); };
    const double mean_weight = compute_mean(GROUP_SIZE, get_weight);
    const auto compute_weighted_mean = [&](int feature) {
        return compute_mean(GROUP_SIZE, [&](int i) { return get_weight(i) * select_feature(feature)(i); }) /
               mean_weight;
    };
    const auto compute_weighted_std = [&](int feature, double mean) {
        return sqrt(
            compute_mean(GROUP_SIZE, [&](int i) { return get_weight(i) * square(select_feature(feature)(i) - mean); }) /
            mean_weight);
    };

    float* features = output + (long long)nucleus * FEATURE_COUNT;
    for (int feature = 0; feature < NEAREST; ++feature) features[feature] = select_feature(feature)(0);
    const double spacing = compute_mean(4, get_distance), radius = compute_weighted_mean(RADIUS),
                 dark = compute_weighted_mean(DARKNESS);
    features[NEAREST] = get_distance(0);
    features[SPACING] = spacing;
    features[SPACING_SPREAD] = compute_std(NEIGHBOUR_COUNT, get_distance) / compute_mean(NEIGHBOUR_COUNT, get_distance);
    features[CROWDING] = radius / spacing;
    features[ALIGNMENT] =
        hypot(compute_group_mean(AXIS_COSINE), compute_group_mean(AXIS_SINE)) / (compute_group_mean(ELONGATION) + 0.01);
    features[SIZE_SPREAD] = compute_weighted_std(RADIUS, radius) / radius;
    features[DARKNESS_SPREAD] = compute_weighted_std(DARKNESS, dark) / (dark + 10);
    features[LOCAL_RADIUS] = radius;
}
