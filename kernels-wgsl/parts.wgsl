// Adds up the parts of a product, always in the same order. Before this come `Real`, and `SHARES`: how many threads
// share the parts of one output.

struct Parameters { outputs: u32, parts: u32 }

@group(0) @binding(0) var<uniform> parameters: Parameters;
@group(0) @binding(1) var<storage, read_write> parts: array<Real>;
@group(0) @binding(2) var<storage, read_write> result: array<Real>;

const WIDTH = THREADS / SHARES;
var<workgroup> sums: array<Real, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
    let output = (id.y * grid.x + id.x) * WIDTH + thread % WIDTH;
    let is_live = output < parameters.outputs;
    var sum = Real();
    for (var part = thread / WIDTH; is_live && part < parameters.parts; part += SHARES) {
        sum += parts[part * parameters.outputs + output];
    }
    if SHARES > 1u {
        sums[thread] = sum;
        workgroupBarrier();
    }
    if is_live && thread < WIDTH {
        for (var share = 1u; share < SHARES; share++) { sum += sums[share * WIDTH + thread]; }
        result[output] = sum;
    }
}
