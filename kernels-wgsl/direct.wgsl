// A product with a thread for each element of C, for matrices that would leave a tile nearly empty.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = (id.y * grid.x + id.x) * THREADS + thread;
    // The batch comes second, as the groups of a convolution are neighbours in memory.
    let n = index % parameters.n;
    let batch = index / parameters.n % parameters.batches;
    let m = index / (parameters.n * parameters.batches) % parameters.m;
    let part = index / (parameters.n * parameters.batches * parameters.m);
    if part >= parameters.parts { return; }

    var sum = Real();
    for (var k = part * parameters.part_length; k < min((part + 1u) * parameters.part_length, parameters.k); k++) {
        sum = fma(a_unit(batch, m, k).x, b_unit(batch, k, n).x, sum);
    }
    c[c_address(part, batch, m, n)] = sum + bias_of(part, n);
}
