//! Resizing bytes in fixed point, as torchvision and Pillow do.
//!
//! A model's logits move by a hundredth if some pixels are off by one, so this rounds wherever they round.

#[derive(Clone, Copy, Debug)]
pub(super) struct Filter {
    pub is_cubic: bool,
    /// Pillow's weights have 22 fractional bits, and torchvision's as many as fit in an `i16`.
    pub is_pillows: bool,
}

const PILLOW_BITS: u32 = 22;

impl Filter {
    fn weight(self, distance: f64) -> f64 {
        match (self.is_cubic, distance.abs()) {
            (false, x) => (1.0 - x).max(0.0),
            (true, x @ ..1.0) => (1.5 * x - 2.5) * x * x + 1.0,
            (true, x @ ..2.0) => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            _ => 0.0,
        }
    }

    /// Resizes the middle dimension of `[outer, from, inner]` to `to`, and gives only the places in `kept`.
    pub fn resize(self, pixels: &[u8], [from, inner]: [usize; 2], to: usize, kept: std::ops::Range<usize>) -> Vec<u8> {
        let step = from as f64 / to as f64;
        let (stretch, reach) = (step.max(1.0), step.max(1.0) * if self.is_cubic { 2.0 } else { 1.0 });
        let taps = |place: usize| {
            let centre = (place as f64 + 0.5) * step;
            let (start, end) = ((centre - reach + 0.5) as usize, ((centre + reach + 0.5) as usize).min(from));
            let weights = Vec::from_iter((start..end).map(|at| self.weight((at as f64 - centre + 0.5) / stretch)));
            let total: f64 = weights.iter().sum();
            (start, Vec::from_iter(weights.into_iter().map(|weight| weight / total)))
        };
        let greatest = (0..to).flat_map(|place| taps(place).1).fold(0.0, f64::max);
        let is_full = |bits: &u32| !self.is_pillows && (greatest * f64::from(2 << bits)).round() > f64::from(i16::MAX);
        let bits = (0..PILLOW_BITS).find(is_full).unwrap_or(PILLOW_BITS);
        let fixed = |weights: Vec<f64>| {
            Vec::from_iter(weights.into_iter().map(|weight| (weight * f64::from(1 << bits)).round() as i32))
        };
        let taps = Vec::from_iter(kept.map(taps).map(|(start, weights)| (start, fixed(weights))));

        let mut resized = Vec::new();
        for plane in pixels.chunks(from * inner) {
            for (start, weights) in &taps {
                resized.extend((start * inner..(start + 1) * inner).map(|first| {
                    let terms = plane[first..]
                        .iter()
                        .step_by(inner)
                        .zip(weights)
                        .map(|(&pixel, weight)| i32::from(pixel) * weight);
                    ((terms.sum::<i32>() + (1 << (bits - 1))) >> bits).clamp(0, 255) as u8
                }));
            }
        }
        resized
    }
}
