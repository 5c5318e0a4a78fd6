// Sorts runs of `span` elements of a matrix's rows: a power of two. Each element counts those that go before it, which
// is stable. Before this come `Element` and `key_of`.

struct Parameters { start: u32, rows: u32, length: u32, span: u32 }

@group(0) @binding(0) var<uniform> parameters: Parameters;
@group(0) @binding(1) var<storage, read_write> source: array<Element>;
@group(0) @binding(2) var<storage, read_write> positions: array<vec2u>;

var<workgroup> keys: array<vec2u, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = (id.y * grid.x + id.x) * THREADS + thread;
    let padded = (parameters.length + parameters.span - 1u) / parameters.span * parameters.span;
    let row_start = index / padded * parameters.length;
    let column = index % padded;
    let is_live = index / padded < parameters.rows && column < parameters.length;
    if is_live { keys[thread] = key_of(source[parameters.start + row_start + column]); }
    workgroupBarrier();
    if !is_live { return; }

    let x = thread % parameters.span;
    let own = keys[thread];
    var place = column - x;
    for (var other = 0u; other < min(parameters.span, parameters.length - (column - x)); other++) {
        let key = keys[thread - x + other];
        place += u32(select(lt_u64(key, own), !lt_u64(own, key), other < x));
    }
    positions[row_start + place] = vec2u(column, 0u);
}
