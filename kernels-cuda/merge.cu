// Merges each pair of sorted runs in a matrix's rows. An element finds its place by a binary search of the other run.
// The words are the keys and positions to read, those to write, the elements, a row's length and a run's.

extern "C" __global__ void fused(const Parameters<7> parameters) {
    const u64 elements = parameters.words[4], length = parameters.words[5], run = parameters.words[6];
    const u64 at = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    if (at >= elements) return;
    const u64 column = at % length, row_start = at - column, own = column / run * run;
    const u64* keys = global<u64>(parameters.words[0]) + row_start;
    const u64 key = keys[column];

    const bool is_second = (column / run & 1) != 0;
    const u64 other = is_second ? own - run : own + run < length ? own + run : length;
    u64 low = other, high = other + run < length ? other + run : length;
    while (low < high) {
        const u64 middle = (low + high) / 2;
        // Of equal keys, the first run's come first.
        if (is_second ? keys[middle] <= key : keys[middle] < key) low = middle + 1;
        else high = middle;
    }
    const u64 target = row_start + (is_second ? other : own) + (column - own) + (low - other);
    global<u64>(parameters.words[2])[target] = key;
    global<i64>(parameters.words[3])[target] = global<i64>(parameters.words[1])[at];
}
