// The address of each matrix of a batch. The words are the result, the first address, the bytes of one, and their number.

extern "C" __global__ void fused(const Parameters<4> parameters) {
    const u64 matrix = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    if (matrix < parameters.words[3]) global<u64>(parameters.words[0])[matrix] = parameters.words[1] + matrix * parameters.words[2];
}
