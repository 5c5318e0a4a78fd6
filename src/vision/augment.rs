//! Random changes that are drawn for each image. All images go through the same ops, so a batch is one plan.

use super::{
    colour::{
        adjust_brightness, adjust_contrast, adjust_hue, adjust_saturation, adjust_sharpness, autocontrast, equalize,
        posterize, solarize,
    },
    draw,
    geometry::warp,
    to_float,
};
use crate::{
    Tensor,
    origin::{enter, require},
};

const STRONGEST: u32 = 30;

/// Changes brightness, contrast, saturation and hue at random, in that order.
#[derive(Clone, Copy, Debug)]
pub struct ColorJitter([f64; 4]);

impl ColorJitter {
    /// The first three factors lie within so much of one, and the turn of the hue, up to a half, within so much of zero.
    #[track_caller]
    pub fn new(brightness: f64, contrast: f64, saturation: f64, hue: f64) -> ColorJitter {
        let (_op, amounts) = (enter("ColorJitter::new"), [brightness, contrast, saturation, hue]);
        require!(
            amounts.iter().all(|amount| (0.0..f64::INFINITY).contains(amount)) && hue <= 0.5,
            "{amounts:?} must not be negative, nor the hue over 0.5"
        );
        ColorJitter(amounts)
    }

    /// Changes each image in a way of its own.
    #[track_caller]
    pub fn apply(&self, images: &Tensor) -> Tensor {
        let (_op, mut x) = (enter("ColorJitter::apply"), to_float(images));
        let adjustments: [fn(&Tensor, Tensor) -> Tensor; 3] = [adjust_brightness, adjust_contrast, adjust_saturation];
        for (adjust, amount) in adjustments.into_iter().zip(self.0).filter(|(_, amount)| *amount > 0.0) {
            x = adjust(&x, draw(&x, (1.0 - amount).max(0.0), 1.0 + amount).to_dtype(x.dtype()));
        }
        if self.0[3] > 0.0 { adjust_hue(&x, draw(&x, -self.0[3], self.0[3]).to_dtype(x.dtype())) } else { x }
    }
}

/// Applies a few of torchvision's fourteen changes to each image, at one strength (Cubuk and others, 2020).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RandAugment {
    num_ops: usize,
    magnitude: u32,
}

impl Default for RandAugment {
    fn default() -> RandAugment {
        RandAugment { num_ops: 2, magnitude: 9 }
    }
}

impl RandAugment {
    /// Two changes, with a magnitude of 9.
    pub fn new() -> RandAugment {
        RandAugment::default()
    }

    /// How many changes follow each other.
    pub fn num_ops(self, num_ops: usize) -> RandAugment {
        RandAugment { num_ops, ..self }
    }

    /// Their strength, from 0 to 30.
    #[track_caller]
    pub fn magnitude(self, magnitude: u32) -> RandAugment {
        let _op = enter("RandAugment::magnitude");
        require!(magnitude <= STRONGEST, "the magnitude {magnitude} is over {STRONGEST}");
        RandAugment { magnitude, ..self }
    }

    /// Changes each image in a way of its own.
    #[track_caller]
    pub fn apply(&self, images: &Tensor) -> Tensor {
        let _op = enter("RandAugment::apply");
        (0..self.num_ops).fold(to_float(images), |x, _| self.once(&x))
    }

    /// The choice 0 changes nothing. A change that was not chosen has an amount of zero.
    fn once(&self, x: &Tensor) -> Tensor {
        let (choice, strength) = (draw(x, 0.0, 14.0).floor(), f64::from(self.magnitude) / f64::from(STRONGEST));
        let signed = draw(x, 0.0, 1.0).lt(0.5).if_else(-strength, strength);
        let amount = |number: i32, most: f64| choice.eq(number).if_else(&signed * most, 0.0);
        let (angle, shift) = (amount(1, 30f64.to_radians()), |number, dim: i32| {
            amount(number, 150.0 / 331.0 * x.size(dim) as f64).trunc()
        });
        // A shear keeps the top left corner in its place.
        let [(shear_x, kept_x), (shear_y, kept_y)] =
            [(2, -2), (3, -1)].map(|(number, dim)| (amount(number, 0.3), amount(number, 0.15 * x.size(dim) as f64)));
        let matrix = [
            [angle.cos(), shear_x - angle.sin(), shift(4, -1) + kept_x],
            [shear_y + angle.sin(), angle.cos(), shift(5, -2) + kept_y],
        ];
        let factor = |number| (amount(number, 0.9) + 1.0).to_dtype(x.dtype());
        let changes = [
            adjust_brightness(x, factor(6)),
            adjust_saturation(x, factor(7)),
            adjust_contrast(x, factor(8)),
            adjust_sharpness(x, factor(9)),
            posterize(x, 8 - (4.0 * strength).round() as u32),
            solarize(x, 1.0 - strength),
            autocontrast(x),
            equalize(x),
        ];
        (6i32..)
            .zip(changes)
            .fold(warp(x, matrix), |chosen, (number, changed)| choice.eq(number).if_else(changed, chosen))
    }
}
