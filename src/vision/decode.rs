//! From an image's file to its pixels.

use crate::{Result, Tensor, io::blame};
use image::{DynamicImage, ImageDecoder, ImageReader, ImageResult, Limits, RgbImage};
use std::path::Path;

/// `[3, height, width]` bytes, upright by its EXIF orientation. Grey and CMYK become RGB, and alpha is dropped, as in torchvision.
///
/// It reads JPEG, PNG, WebP, GIF, BMP, TIFF and PNM, whatever the file's name says, of up to 512 MiB of pixels.
pub fn read_image(path: impl AsRef<Path>) -> Result<Tensor> {
    let image = decode(path.as_ref())?;
    let shape = [image.height() as usize, image.width() as usize, 3];
    Ok(Tensor::from_data(image.into_raw(), shape).permute((2, 0, 1)))
}

pub(super) fn decode(path: &Path) -> Result<RgbImage> {
    let read = || -> ImageResult<RgbImage> {
        let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
        Limits::default().reserve(decoder.total_bytes())?;
        let (orientation, mut image) = (decoder.orientation()?, DynamicImage::from_decoder(decoder)?);
        image.apply_orientation(orientation);
        Ok(image.into_rgb8())
    };
    match read() {
        Ok(image) if image.is_empty() => Err(blame(path, "the image has no pixels")),
        outcome => outcome.map_err(|error| blame(path, error)),
    }
}
