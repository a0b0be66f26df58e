// Enough of CUDA for g++ to run a kernel on the host. Blocks run one after another. A block's threads are fibres that
// yield only at barriers, so a missing barrier shows as a result that changes when the order is reversed.

#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstring>
#include <utility>

#define __global__
#define __device__
#define __shared__ static __attribute__((section("shared_memory")))

// Shared memory is poisoned in each block. This byte makes the linker mark the section's ends in every file.
__shared__ __attribute__((used)) char shared_byte;
extern char __start_shared_memory[], __stop_shared_memory[];

static struct {
    unsigned x, y, z;
} threadIdx, blockIdx, blockDim, gridDim;

namespace host {

enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE };
constexpr int MAX_THREADS = 1024, LANE_COUNT = 32;

// Fibres switch with _longjmp, because swapcontext makes a system call each time.
static struct Fibre {
    jmp_buf registers;
    bool started;
    State state;
    long long exchange_value;
    char stack[32768];
} fibres[MAX_THREADS];
static jmp_buf scheduler;
static int current;
static void (*kernel_entry)(void**);
static void** arguments;

static void yield_to_scheduler(State state) {
    fibres[current].state = state;
    if (!_setjmp(fibres[current].registers)) _longjmp(scheduler, 1);
}

static void resume_fibre(int thread) {
    Fibre& fibre = fibres[current = thread];
    threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / (blockDim.x * blockDim.y)};
    if (_setjmp(scheduler)) return;
    if (std::exchange(fibre.started, true)) _longjmp(fibre.registers, 1);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = fibre.stack, context.uc_stack.ss_size = sizeof fibre.stack;
    makecontext(
        &context,
        [] {
            while (true) kernel_entry(arguments), yield_to_scheduler(DONE);
        },
        0);
    setcontext(&context);
}

// Returns whether all these fibres stopped in the same state; if not, resets all fibres.
static bool check_same_state(int first, int count) {
    for (int thread = first; thread < first + count; ++thread) {
        if (fibres[thread].state == fibres[first].state) continue;
        for (Fibre& fibre : fibres) fibre.started = false;
        return false;
    }
    return true;
}

static bool run_block(int threads, bool reversed) {
    std::memset(__start_shared_memory, 0x5A, __stop_shared_memory - __start_shared_memory);
    do {
        for (int warp = 0; warp < threads; warp += LANE_COUNT) {
            const int first = reversed ? threads - LANE_COUNT - warp : warp;
            do {
                for (int lane = 0; lane < LANE_COUNT; ++lane)
                    resume_fibre(first + (reversed ? LANE_COUNT - 1 - lane : lane));
                if (!check_same_state(first, LANE_COUNT)) return false;
            } while (fibres[first].state == AT_WARP_BARRIER);
        }
        if (!check_same_state(0, threads)) return false;
    } while (fibres[0].state != DONE);
    return true;
}

template <typename... Parameters, std::size_t... index>
void call_kernel(void (*kernel)(Parameters...), void** values, std::index_sequence<index...>) {
    kernel(*static_cast<Parameters*>(values[index])...);
}

template <typename... Parameters>
void call_kernel(void (*kernel)(Parameters...), void** values) {
    call_kernel(kernel, values, std::index_sequence_for<Parameters...>{});
}

// `sizes` are the grid's and the block's. False if only some threads reach a barrier.
template <auto kernel>
bool run_grid(const unsigned* sizes, void** values, bool reversed) {
    gridDim = {sizes[0], sizes[1], sizes[2]}, blockDim = {sizes[3], sizes[4], sizes[5]};
    kernel_entry = [](void** parameters) { call_kernel(kernel, parameters); }, arguments = values;
    for (unsigned blocks = gridDim.x * gridDim.y * gridDim.z, i = 0; i < blocks; ++i) {
        const unsigned block = reversed ? blocks - 1 - i : i;
        blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / (gridDim.x * gridDim.y)};
        if (!run_block(blockDim.x * blockDim.y * blockDim.z, reversed)) return false;
    }
    return true;
}

// Every lane publishes `value`; `read` then receives the fibres of the warp.
template <typename T, typename Read>
auto exchange(T value, Read read) {
    std::memcpy(&fibres[current].exchange_value, &value, sizeof value);
    yield_to_scheduler(AT_WARP_BARRIER);
    const auto result = read(fibres + current / LANE_COUNT * LANE_COUNT);
    yield_to_scheduler(AT_WARP_BARRIER);
    return result;
}

}  // namespace host

static void __syncthreads() { host::yield_to_scheduler(host::AT_BLOCK_BARRIER); }
static void __syncwarp() { host::yield_to_scheduler(host::AT_WARP_BARRIER); }

template <typename T>
T __shfl_sync(unsigned, T value, int lane) {
    return host::exchange(value, [&](host::Fibre* warp) {
        std::memcpy(&value, &warp[lane].exchange_value, sizeof value);
        return value;
    });
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
    return __shfl_sync(mask, value, host::current % host::LANE_COUNT ^ bits);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, int offset) {
    const int lane = host::current % host::LANE_COUNT;
    return __shfl_sync(mask, value, lane < offset ? lane : lane - offset);
}

static unsigned __ballot_sync(unsigned, bool vote) {
    return host::exchange((long long)vote, [](host::Fibre* warp) {
        unsigned votes = 0;
        for (int lane = 0; lane < host::LANE_COUNT; ++lane) votes |= warp[lane].exchange_value << lane;
        return votes;
    });
}

static int atomicAdd(int* address, int value) { return std::exchange(*address, *address + value); }

static int __dp4a(int first, int second, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(first >> shift) * (signed char)(second >> shift);
    return sum;
}
static int __popc(unsigned bits) { return __builtin_popcount(bits); }
static int __ffs(unsigned bits) { return __builtin_ffs(bits); }

template <typename T>
T min(T first, T second) {
    return second < first ? second : first;
}

template <typename T>
T max(T first, T second) {
    return second > first ? second : first;
}
