// Sorts runs of a matrix's rows in shared memory, by a bitonic network on keys and places, which makes it stable.
// Before this come `key_of`, `Element`, `FLIP` and `TILE`. The words are the source, the positions, the keys (or zero if no merge
// follows), the rows, their length, and a run's length: a power of two up to `TILE`.

extern "C" __global__ void fused(const Parameters<6> parameters) {
    const Element* source = global<Element>(parameters.words[0]);
    i64* positions = global<i64>(parameters.words[1]);
    const u64 rows = parameters.words[3], length = parameters.words[4];
    const u32 run = (u32)parameters.words[5];
    // Rows are padded to whole runs. The padding has the greatest key and the last places, so it stays at the end.
    const u64 padded = (length + run - 1) / run * run, first = (u64)blockIdx.x * TILE;
    __shared__ u64 keys[TILE];
    __shared__ u32 places[TILE];

    for (u32 place = threadIdx.x; place < TILE; place += blockDim.x) {
        const u64 row = (first + place) / padded, column = (first + place) % padded;
        keys[place] = row < rows && column < length ? key_of(source[row * length + column]) ^ FLIP : ~0ull;
        places[place] = place;
    }
    __syncthreads();

    for (u32 size = 2; size <= run; size *= 2) {
        for (u32 reach = size / 2; reach > 0; reach /= 2) {
            for (u32 pair = threadIdx.x; pair < TILE / 2; pair += blockDim.x) {
                const u32 low = 2 * pair - (pair & (reach - 1)), high = low + reach;
                const u64 low_key = keys[low], high_key = keys[high];
                const u32 low_place = places[low], high_place = places[high];
                const bool rises = low_key < high_key || (low_key == high_key && low_place < high_place);
                if (rises != (size == run || (low & size) == 0)) {
                    keys[low] = high_key;
                    keys[high] = low_key;
                    places[low] = high_place;
                    places[high] = low_place;
                }
            }
            __syncthreads();
        }
    }

    for (u32 place = threadIdx.x; place < TILE; place += blockDim.x) {
        const u64 row = (first + place) / padded, column = (first + place) % padded;
        if (row < rows && column < length) {
            positions[row * length + column] = (i64)column - (i64)place + (i64)places[place];
            if (parameters.words[2] != 0) global<u64>(parameters.words[2])[row * length + column] = keys[place];
        }
    }
}
