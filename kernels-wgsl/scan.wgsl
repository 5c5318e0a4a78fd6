// The running sums or products along the rows of a matrix, `span` threads to a row: a power of two.
// Before this come `Element` and `combine`.

struct Parameters { start: u32, rows: u32, length: u32, span: u32 }

@group(0) @binding(0) var<uniform> parameters: Parameters;
@group(0) @binding(1) var<storage, read_write> source: array<Element>;
@group(0) @binding(2) var<storage, read_write> result: array<Element>;

var<workgroup> totals: array<Element, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = ((id.y * grid.x + id.x) * THREADS + thread) / parameters.span;
    let x = thread % parameters.span;
    var carry = Element();
    for (var first = 0u; first < parameters.length; first += parameters.span) {
        let at = row * parameters.length + first + x;
        let is_live = row < parameters.rows && first + x < parameters.length;
        var total = Element();
        if is_live { total = source[parameters.start + at]; }
        for (var reach = 1u; reach < parameters.span; reach *= 2u) {
            totals[thread] = total;
            workgroupBarrier();
            if x >= reach { total = combine(totals[thread - reach], total); }
            workgroupBarrier();
        }
        if first > 0u { total = combine(carry, total); }
        if is_live { result[at] = total; }
        totals[thread] = total;
        workgroupBarrier();
        carry = totals[thread - x + parameters.span - 1u];
        workgroupBarrier();
    }
}
