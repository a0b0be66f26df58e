// CUDA kernels of convolution.py.

constexpr int MAX_ACTIVATION = 127, INPUT_GROUP_SIZE = 4, OUTPUT_GROUP_SIZE = 16;

// Four words that load or store in one instruction.
struct alignas(16) Words {
    int values[4];
};

// One thread per pixel.
extern "C" __global__ void quantize_rgb(const byte* __restrict__ rgb, int pixel_count, const byte* __restrict__ table,
                                        byte* output) {
    const long long index = get_thread_index();
    if (index >= pixel_count) return;
    const byte* pixel = rgb + 3 * index;
    reinterpret_cast<int*>(output)[index] = table[pixel[0]] | table[256 + pixel[1]] << 8 | table[512 + pixel[2]] << 16;
}

// One thread per pixel.
extern "C" __global__ void compute_softmax(const byte* __restrict__ logits, int pixel_count, int channel_count,
                                           int class_count, const int* __restrict__ exponentials, byte* output) {
    const long long index = get_thread_index();
    if (index >= pixel_count) return;
    const byte* values = logits + index * channel_count;
    int maximum = 0, total = 0;
    for (int channel = 0; channel < class_count; ++channel) maximum = max(maximum, (int)values[channel]);
    for (int channel = 0; channel < class_count; ++channel) total += exponentials[maximum - values[channel]];
    for (int channel = 0; channel < class_count; ++channel)
        output[channel * pixel_count + index] = (255 * exponentials[maximum - values[channel]] + total / 2) / total;
}

// Adds the products of four input channels to the sums of one output group.
__device__ inline void accumulate_products(int inputs, const Words* __restrict__ weights, int* sums) {
#pragma unroll
    for (int part = 0; part < OUTPUT_GROUP_SIZE / 4; ++part) {
        const Words words = weights[part];
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[4 * part + i] = __dp4a(inputs, words.values[i], sums[4 * part + i]);
    }
}

// One thread per output pixel and output group; blockIdx.z is the group.
extern "C" __global__ void apply_convolution(const byte* __restrict__ activations, int height, int width,
                                             int input_count, const int* __restrict__ weights,
                                             const float* __restrict__ scales, const float* __restrict__ offsets,
                                             int kernel_size, int stride, int dilation, int padding, byte* output) {
    const int x = get_pixel_x(), y = get_pixel_y(), output_width = (width + stride - 1) / stride;
    if (x >= output_width || y * stride >= height) return;

    constexpr int WEIGHT_STEP = OUTPUT_GROUP_SIZE / 4;
    const int word_count = input_count / INPUT_GROUP_SIZE;
    int sums[OUTPUT_GROUP_SIZE] = {};
    for (int row = 0; row < kernel_size; ++row) {
        for (int column = 0; column < kernel_size; ++column) {
            const int source_y = y * stride + row * dilation - padding;
            const int source_x = x * stride + column * dilation - padding;
            if (source_y < 0 || source_y >= height || source_x < 0 || source_x >= width) continue;
            const byte* pixel = activations + ((long long)source_y * width + source_x) * input_count;
            const int tap = (blockIdx.z * kernel_size + row) * kernel_size + column;
            const Words* tap_weights = reinterpret_cast<const Words*>(weights) + tap * word_count * WEIGHT_STEP;
            if (word_count % 4) {
                for (int word = 0; word < word_count; ++word)
                    accumulate_products(reinterpret_cast<const int*>(pixel)[word], tap_weights + word * WEIGHT_STEP,
                                        sums);
                continue;
            }
            for (int word = 0; word < word_count; word += 4) {
                const Words inputs = reinterpret_cast<const Words*>(pixel)[word / 4];
#pragma unroll
                for (int i = 0; i < 4; ++i)
                    accumulate_products(inputs.values[i], tap_weights + (word + i) * WEIGHT_STEP, sums);
            }
        }
    }

    Words result = {};
#pragma unroll
    for (int i = 0; i < OUTPUT_GROUP_SIZE; ++i) {
        const int channel = blockIdx.z * OUTPUT_GROUP_SIZE + i;
        const float value = (float)sums[i] * scales[channel] + offsets[channel];
        result.values[i / 4] |= (int)fminf(fmaxf(value, 0.0f), MAX_ACTIVATION) << 8 * (i % 4);
    }
    reinterpret_cast<Words*>(output)[((long long)y * output_width + x) * gridDim.z + blockIdx.z] = result;
}
