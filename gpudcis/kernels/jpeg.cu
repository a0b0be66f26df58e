// CUDA implementation of jpeg.py. decode_tiles runs one warp per tile: the first lane reads the entropy-coded data,
// which is serial, and all lanes apply the inverse cosine transform. assemble_rgb runs one thread per pixel.

constexpr int COMPONENTS = 3, FAST_BITS = 10, CODE_BITS = 16, END_OF_IMAGE = 0xD9, FIRST_RESTART = 0xD0;

// One row of the component table that _upload_tables in jpeg.py builds.
struct Component {
    int blocks_across, blocks_down, block_size, extra_shift, transform[8][8], quantisation[64], natural_index[64];
};

struct BitReader {
    const byte *position, *end;
    unsigned long long bits = 0;
    int bit_count = 0, padding_count = 0;

    // Makes at least 32 bits available. Zero bytes, counted in padding_count, stand for what follows a marker.
    __device__ void refill() {
        if (bit_count >= 32) return;
        if (position + 4 <= end) {
            const unsigned word = (unsigned)position[0] << 24 | position[1] << 16 | position[2] << 8 | position[3];
            if (!((~word - 0x01010101u) & word & 0x80808080u)) {  // No byte is 0xFF.
                bits |= (unsigned long long)word << (32 - bit_count);
                bit_count += 32, position += 4;
                return;
            }
        }
        for (; bit_count < 32; bit_count += 8) {
            if (position + 2 > end || (position[0] == 0xFF && position[1])) {
                ++padding_count;
                continue;
            }
            bits |= (unsigned long long)position[0] << (56 - bit_count);
            position += 1 + (position[0] == 0xFF);
        }
    }

    // Reads a Huffman code and the signed `value` after it. Returns the symbol, or -1 for an unassigned code.
    __device__ int read_symbol(const short* fast_table, const short* table, int& value) {
        refill();
        int entry = fast_table[bits >> (64 - FAST_BITS)];
        if (!entry) entry = table[bits >> (64 - CODE_BITS)];
        const int code_length = entry >> 8, value_length = entry & 15;
        const int raw = (unsigned)((bits << code_length) >> 32) >> 1 >> (31 - value_length);
        value = 2 * raw >> value_length ? raw : raw + 1 - (1 << value_length);
        bits <<= code_length + value_length, bit_count -= code_length + value_length;
        return entry ? entry & 255 : -1;
    }

    // Returns whether the data ended exactly here, at `marker`, and continues after it.
    __device__ bool skip_marker(int marker) {
        refill();
        const int unread_bits = bit_count - 8 * padding_count;
        while (position + 3 <= end && position[0] == 0xFF && position[1] == 0xFF) ++position;
        const bool found = position + 2 <= end && position[0] == 0xFF && position[1] == marker;
        position += 2, bits = bit_count = padding_count = 0;
        return found && unread_bits >= 0 && unread_bits < 8;
    }
};

// Writes one block's dequantised coefficients to the zeroed `coefficients`. Returns false for invalid data.
__device__ bool read_block(BitReader& reader, const Component& component, const short* fast_tables, const short* tables,
                           int& prediction, int* coefficients) {
    int value;
    if (reader.read_symbol(fast_tables, tables, value) >> 4) return false;
    coefficients[0] = (prediction += value) * component.quantisation[0];
    for (int index = 1; index < 64; ++index) {
        const int symbol = reader.read_symbol(fast_tables + (1 << FAST_BITS), tables + (1 << CODE_BITS), value);
        if (!symbol) break;
        index += symbol >> 4;
        if (symbol < 0 || index > 63 || (!(symbol & 15) && symbol != 0xF0)) return false;
        coefficients[component.natural_index[index]] = value * component.quantisation[index];
    }
    return true;
}

__device__ inline int descale(int value, int shift) { return (value + (1 << (shift - 1))) >> shift; }

extern "C" __global__ void decode_tiles(const byte* __restrict__ data, const int* __restrict__ spans, int tile_count,
                                        const byte* __restrict__ prefix, int prefix_length,
                                        const short* __restrict__ huffman, const int* __restrict__ component_table,
                                        int restart_interval, int height, int width, byte* planes, byte* is_valid) {
    __shared__ short fast_tables[2 * COMPONENTS << FAST_BITS];
    __shared__ Component components[COMPONENTS];
    __shared__ int warp_coefficients[WARPS_PER_BLOCK][64], warp_columns[WARPS_PER_BLOCK][64];
    const int lane = threadIdx.x, thread = threadIdx.y * WARP_SIZE + lane, tile = get_warp_index();
    for (int i = thread; i < 2 * COMPONENTS << FAST_BITS; i += WARPS_PER_BLOCK * WARP_SIZE) {
        const short entry = huffman[i << (CODE_BITS - FAST_BITS)];
        fast_tables[i] = entry >> 8 <= FAST_BITS ? entry : 0;
    }
    for (int i = thread; i < (int)(sizeof components / sizeof(int)); i += WARPS_PER_BLOCK * WARP_SIZE)
        reinterpret_cast<int*>(components)[i] = component_table[i];
    int *coefficients = warp_coefficients[threadIdx.y], *columns = warp_columns[threadIdx.y];
    coefficients[lane] = coefficients[lane + WARP_SIZE] = 0;
    __syncthreads();
    if (tile >= tile_count) return;

    const byte* start = data + spans[2 * tile];
    bool valid = spans[2 * tile + 1] > prefix_length;
    for (int i = lane; valid && i < prefix_length; i += WARP_SIZE) valid = start[i] == prefix[i];
    if (__ballot_sync(FULL_WARP_MASK, !valid)) {
        if (lane == 0) is_valid[tile] = false;
        return;
    }

    BitReader reader{start + prefix_length, start + spans[2 * tile + 1]};
    const int units_across = width / (components[0].blocks_across * components[0].block_size);
    const int unit_count = units_across * (height / (components[0].blocks_down * components[0].block_size));
    int predictions[COMPONENTS] = {};
    for (int unit = 0; unit < unit_count; ++unit) {
        if (lane == 0 && valid && restart_interval && unit && unit % restart_interval == 0) {
            valid = reader.skip_marker(FIRST_RESTART + (unit / restart_interval - 1) % 8);
            predictions[0] = predictions[1] = predictions[2] = 0;
        }
#pragma unroll
        for (int channel = 0; channel < COMPONENTS; ++channel) {
            const Component& component = components[channel];
            const int size = component.block_size, across = component.blocks_across, down = component.blocks_down;
            for (int block = 0; block < across * down; ++block) {
                if (lane == 0 && valid)
                    valid = read_block(reader, component, fast_tables + (2 * channel << FAST_BITS),
                                       huffman + (2 * channel << CODE_BITS), predictions[channel], coefficients);
                __syncwarp();
                for (int i = lane; i < 8 * size; i += WARP_SIZE) {
                    int sum = 0;
                    for (int k = 0; k < 8; ++k) sum += component.transform[i / 8][k] * coefficients[8 * k + i % 8];
                    columns[i] = descale(sum, 11 + component.extra_shift);
                }
                __syncwarp();
                const int top = (unit / units_across * down + block / across) * size;
                const int left = (unit % units_across * across + block % across) * size;
                byte* corner = planes + (((long long)tile * COMPONENTS + channel) * height + top) * width + left;
                for (int i = lane; i < 8 * size && i % 8 < size; i += WARP_SIZE) {
                    int sum = 0;
                    for (int k = 0; k < 8; ++k) sum += component.transform[i % 8][k] * columns[i / 8 * 8 + k];
                    corner[i / 8 * width + i % 8] = clamp(descale(sum, 18 + component.extra_shift) + 128, 0, 255);
                }
                coefficients[lane] = coefficients[lane + WARP_SIZE] = 0;
                __syncwarp();
            }
        }
    }
    if (lane == 0) is_valid[tile] = valid && reader.skip_marker(END_OF_IMAGE);
}

// `top` and `left` are the output's offset in the grid of tiles. Chroma is subsampled by `step_y` and `step_x`.
extern "C" __global__ void assemble_rgb(const byte* __restrict__ planes, int tile_height, int tile_width,
                                        int tiles_across, int step_y, int step_x, int interpolates, int is_ycbcr,
                                        int top, int left, int height, int width, byte* output) {
    if (get_pixel_x() >= width || get_pixel_y() >= height) return;
    const int grid_y = get_pixel_y() + top, grid_x = get_pixel_x() + left, plane_size = tile_height * tile_width;
    const int y = grid_y % tile_height, x = grid_x % tile_width;
    const byte* tile = planes + (long long)(grid_y / tile_height * tiles_across + grid_x / tile_width) * 3 * plane_size;

    // The triangle filter weights the nearest sample 3 and the next 1, with a rounding bias that alternates.
    const auto read_chroma = [&](int channel) -> int {
        const auto read = [&](int dy, int dx) -> int {
            const int row = clamp(y / step_y + dy, 0, tile_height / step_y - 1);
            return tile[channel * plane_size + row * tile_width + clamp(x / step_x + dx, 0, tile_width / step_x - 1)];
        };
        if (!interpolates || step_x == 1) return read(0, 0);
        const int dy = y % 2 * 2 - 1, dx = x % 2 * 2 - 1;
        if (step_y == 1) return (3 * read(0, 0) + read(0, dx) + 1 + x % 2) >> 2;
        return (9 * read(0, 0) + 3 * (read(dy, 0) + read(0, dx)) + read(dy, dx) + 8 - x % 2) >> 4;
    };
    int rgb[3] = {tile[y * tile_width + x], read_chroma(1), read_chroma(2)};
    if (is_ycbcr) {
        const int luma = rgb[0], blue = rgb[1] - 128, red = rgb[2] - 128;
        rgb[0] = luma + descale(91881 * red, 16);
        rgb[1] = luma + descale(-22554 * blue - 46802 * red, 16);
        rgb[2] = luma + descale(116130 * blue, 16);
    }
    byte* pixel = output + 3 * ((long long)get_pixel_y() * width + get_pixel_x());
    for (int channel = 0; channel < 3; ++channel) pixel[channel] = clamp(rgb[channel], 0, 255);
}
