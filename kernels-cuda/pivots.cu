// From LAPACK's swaps to the order of a matrix's rows, followed by the number of swaps. A thread takes a matrix.
// The words are the result, the swaps, the rows of one matrix, and the number of matrices.

extern "C" __global__ void fused(const Parameters<4> parameters) {
    const u64 matrix = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    if (matrix >= parameters.words[3]) return;
    const i32 rows = (i32)parameters.words[2];
    i32* order = global<i32>(parameters.words[0]) + matrix * (rows + 1);
    const i32* swaps = global<i32>(parameters.words[1]) + matrix * rows;
    for (i32 row = 0; row < rows; row++) order[row] = row;
    i32 count = 0;
    for (i32 row = 0; row < rows; row++) {
        // Nothing says what the pivot of a column of NaNs is.
        const i32 other = min(max(swaps[row] - 1, row), rows - 1), own = order[row];
        order[row] = order[other], order[other] = own, count += other != row;
    }
    order[rows] = count;
}
