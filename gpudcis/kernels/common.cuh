// Prepended to every .cu file. NVRTC has no standard headers.

using byte = unsigned char;

constexpr int WARP_SIZE = 32, WARPS_PER_BLOCK = 8;
[[maybe_unused]] constexpr unsigned FULL_WARP_MASK = 0xffffffffu;

// Indices for the launch configurations of launch.py. With configure_item_warps, threadIdx.x is the lane and
// threadIdx.y is the warp.
__device__ inline int get_pixel_x() { return blockIdx.x * WARP_SIZE + threadIdx.x; }
__device__ inline int get_pixel_y() { return blockIdx.y * WARPS_PER_BLOCK + threadIdx.y; }
__device__ inline int get_thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline int get_warp_index() { return blockIdx.x * WARPS_PER_BLOCK + threadIdx.y; }

__device__ inline int clamp(int value, int low, int high) { return min(max(value, low), high); }
__device__ inline byte to_byte(float value) { return (int)fminf(fmaxf(value, 0.0f), 255.0f); }

template <typename T>
__device__ inline T square(T value) {
    return value * value;
}

template <typename T>
__device__ inline T warp_sum(T value) {
    for (int offset = WARP_SIZE / 2; offset; offset /= 2) value += __shfl_xor_sync(FULL_WARP_MASK, value, offset);
    return value;
}
