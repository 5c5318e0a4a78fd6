// The operands of a convolution as matrices that are never stored, a pair for each group. All tensors are channels-last.
// Before this come `PART`, and `geometry()`, which gives the parameters' `Operands` or a constant copy of them.
//
//   PART         m             n          k
//   OUTPUT       output pixel  filter     tap
//   INPUT_GRAD   input pixel   channel    (place in the window, filter)
//   WEIGHT_GRAD  filter        tap        output pixel
//
// A tap is a place in the window and a channel.

const OUTPUT = 0;
const INPUT_GRAD = 1;
const WEIGHT_GRAD = 2;

// Pairs are (down, across). Channels and filters are those of one group.
struct Operands {
    @align(16) input: vec2u,
    output: vec2u,
    window: vec2u,
    stride: vec2u,
    padding: vec2u,
    dilation: vec2u,
    channels: u32,
    filters: u32,
    @size(8) groups: u32,
}

fn spot_in(size: vec2u, position: u32) -> vec2u { return vec2u(position / size.y % size.x, position % size.y); }

fn pixel_at(size: vec2u, image: u32, spot: vec2u) -> u32 { return (image * size.x + spot.x) * size.y + spot.y; }

fn input_under(group: u32, pixel: u32, tap: u32) -> u32 {
    let g = geometry();
    // In the padding this wraps, and so is past the end.
    let spot = spot_in(g.output, pixel) * g.stride + spot_in(g.window, tap / g.channels) * g.dilation - g.padding;
    let source = pixel_at(g.input, pixel / (g.output.x * g.output.y), spot);
    return select(NOWHERE, (source * g.groups + group) * g.channels + tap % g.channels, all(spot < g.input));
}

// The output that takes this input pixel at this place in its window.
fn output_over(group: u32, pixel: u32, place: u32, filter_index: u32) -> u32 {
    let g = geometry();
    let corner = spot_in(g.input, pixel) + g.padding - spot_in(g.window, place) * g.dilation;
    let exists = all(corner < g.output * g.stride) & all(corner % g.stride == vec2u());
    let source = pixel_at(g.output, pixel / (g.input.x * g.input.y), corner / g.stride);
    return select(NOWHERE, output_at(group, source, filter_index), exists);
}

fn output_at(group: u32, pixel: u32, filter_index: u32) -> u32 {
    return (pixel * geometry().groups + group) * geometry().filters + filter_index;
}

fn weight_at(group: u32, filter_index: u32, tap: u32) -> u32 {
    let g = geometry();
    return (group * g.filters + filter_index) * g.window.x * g.window.y * g.channels + tap;
}

fn a_address(group: u32, m: u32, k: u32) -> u32 {
    if PART == OUTPUT { return input_under(group, m, k); }
    if PART == INPUT_GRAD { return output_over(group, m, k / geometry().filters, k % geometry().filters); }
    return output_at(group, k, m);
}

fn b_address(group: u32, k: u32, n: u32) -> u32 {
    let g = geometry();
    if PART == OUTPUT { return weight_at(group, n, k); }
    if PART == INPUT_GRAD { return weight_at(group, k % g.filters, k / g.filters * g.channels + n); }
    return input_under(group, k, n);
}
