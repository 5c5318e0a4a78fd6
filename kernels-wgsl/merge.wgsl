// Merges each pair of sorted runs of `span` positions in a matrix's rows. An element finds its place by a binary search
// of the other run. Before this come `Element` and `key_of`.

struct Parameters { start: u32, rows: u32, length: u32, span: u32 }

@group(0) @binding(0) var<uniform> parameters: Parameters;
@group(0) @binding(1) var<storage, read_write> source: array<Element>;
@group(0) @binding(2) var<storage, read_write> runs: array<vec2u>;
@group(0) @binding(3) var<storage, read_write> merged: array<vec2u>;

fn key_at(row_start: u32, place: u32) -> vec2u {
    return key_of(source[parameters.start + row_start + runs[row_start + place].x]);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = (id.y * grid.x + id.x) * THREADS + thread;
    if index >= parameters.rows * parameters.length { return; }
    let column = index % parameters.length;
    let row_start = index - column;
    let key = key_at(row_start, column);

    let own = column - column % parameters.span;
    let is_second = (own & parameters.span) != 0u;
    let other = min(own ^ parameters.span, parameters.length);
    var low = other;
    var high = min(other + parameters.span, parameters.length);
    while low < high {
        let middle = (low + high) / 2u;
        let theirs = key_at(row_start, middle);
        // Of equal keys, the first run's come first.
        if select(lt_u64(theirs, key), !lt_u64(key, theirs), is_second) { low = middle + 1u; } else { high = middle; }
    }
    merged[row_start + min(own, other) + (column - own) + (low - other)] = runs[index];
}
