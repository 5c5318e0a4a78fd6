//! A folder with a folder of images for each class.

use super::decode::decode;
use crate::{
    Dataset, Dims, Error, Pass, Result, Tensor,
    error::OrPanic,
    origin::{enter, require},
    tensor::{PerAxis, random},
};
use fast_image_resize::{
    FilterType, ResizeAlg, ResizeOptions, Resizer,
    images::{TypedImage, TypedImageRef},
    pixels::U8x3,
};
use image::{ImageFormat, RgbImage};
use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};
use walkdir::WalkDir;

/// The share of the shorter side that evaluation keeps in place of a random crop.
const CENTRAL_SHARE: f64 = 0.875;
const RATIOS: [f64; 2] = [0.75, 4.0 / 3.0];
const CROP_TRIES: usize = 10;

/// The images under `root/CLASS/`, at any depth. A sample is `[3, height, width]` bytes, as [`read_image`](super::read_image)
/// gives them, and its class as an `i64`.
///
/// Classes are numbered in the order of their names. Hidden files, files of other kinds and folders without images are passed over.
#[derive(Clone)]
#[must_use]
pub struct ImageFolder {
    classes: Arc<[String]>,
    samples: Arc<[(PathBuf, i64)]>,
    sizing: Option<([usize; 2], Crop)>,
}

/// The part of an image that is scaled to the size.
#[derive(Clone, Copy)]
enum Crop {
    Whole,
    /// This share of the largest part that has the size's proportions.
    Centre(f64),
    /// Between these shares of the area.
    Random([f64; 2]),
}

impl ImageFolder {
    /// Lists the images, and reads none. Without a size, those of a batch must all have one.
    pub fn open(root: impl AsRef<Path>) -> Result<ImageFolder> {
        let (root, mut classes, mut samples) = (root.as_ref(), Vec::<String>::new(), Vec::new());
        let is_shown = |name: &std::ffi::OsStr| !name.as_encoded_bytes().starts_with(b".") && name != "__MACOSX";
        let entries = WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
        for entry in entries.filter_entry(|entry| entry.depth() == 0 || is_shown(entry.file_name())) {
            let entry = entry.map_err(|error| Error::file(error.path().unwrap_or(root), &error))?;
            let is_image = ImageFormat::from_path(entry.path()).is_ok_and(|format| format.reading_enabled());
            if let Some(folder) =
                entry.path().ancestors().nth(entry.depth().saturating_sub(1)).and_then(Path::file_name)
                && entry.depth() > 1
                && is_image
                && entry.file_type().is_file()
            {
                let class = folder.to_string_lossy();
                classes.extend(classes.last().is_none_or(|last| *last != class).then(|| class.into_owned()));
                samples.push((entry.into_path(), classes.len() as i64 - 1));
            }
        }
        if samples.is_empty() {
            return Err(Error::file(
                root,
                "it has no folders of images. It needs one for each class, such as cats/1.jpg",
            ));
        }
        Ok(ImageFolder { classes: classes.into(), samples: samples.into(), sizing: None })
    }

    /// Numbers the classes as another set does, which may have more. It is an error if that lacks one of these.
    pub fn with_classes(self, classes: &[String]) -> Result<ImageFolder> {
        let renumbered = |(path, own): &(PathBuf, i64)| {
            let name = &self.classes[*own as usize];
            let class = classes.iter().position(|known| known == name);
            Ok((
                path.clone(),
                class.ok_or_else(|| Error::file(path, format_args!("its class {name:?} is not among {classes:?}")))?
                    as i64,
            ))
        };
        Ok(ImageFolder {
            samples: self.samples.iter().map(renumbered).collect::<Result<_>>()?,
            classes: classes.into(),
            ..self
        })
    }

    /// The classes' names.
    pub fn classes(&self) -> &[String] {
        &self.classes
    }

    /// Each image's file and class.
    pub fn samples(&self) -> &[(PathBuf, i64)] {
        &self.samples
    }

    /// Scales each whole image to a size, which is one number or the height and the width. All scaling is antialiased.
    #[track_caller]
    pub fn resize(self, size: impl Dims) -> ImageFolder {
        self.sized(size, Crop::Whole)
    }

    /// Scales the centre of each image, without stretching it. A `share` of 0.875 is torchvision's `Resize(256)` and `CenterCrop(224)`.
    #[track_caller]
    pub fn center_crop(self, size: impl Dims, share: f64) -> ImageFolder {
        let _op = enter("center_crop");
        require!(share > 0.0 && share <= 1.0, "the share {share} must be above 0 and at most 1");
        self.sized(size, Crop::Centre(share))
    }

    /// Scales a random part, of at least 8% of the area. For evaluation it takes the centre, with a share of 0.875.
    #[track_caller]
    pub fn random_resized_crop(self, size: impl Dims) -> ImageFolder {
        self.random_resized_crop_within(size, [0.08, 1.0])
    }

    /// The same, between these shares of the area.
    #[track_caller]
    pub fn random_resized_crop_within(self, size: impl Dims, areas @ [least, most]: [f64; 2]) -> ImageFolder {
        let _op = enter("random_resized_crop");
        require!(
            0.0 < least && least <= most && most <= 1.0,
            "the shares {areas:?} must rise from above 0 to at most 1"
        );
        self.sized(size, Crop::Random(areas))
    }

    #[track_caller]
    fn sized(self, size: impl Dims, crop: Crop) -> ImageFolder {
        let (_op, size) = (enter("ImageFolder"), PerAxis::new(size).get("size", 2, 1));
        require!(size[0].max(size[1]) <= 1 << 14, "the size {size:?} is over 16,384");
        ImageFolder { sizing: Some(([size[0], size[1]], crop)), ..self }
    }

    /// Adds one image's pixels, with the channels innermost, and gives its height and width.
    fn append(&self, index: usize, pass: Pass, resizer: &mut Resizer, pixels: &mut Vec<u8>) -> Result<[usize; 2]> {
        let path = &self.samples[index].0;
        let image = decode(path)?;
        let Some((size @ [height, width], crop)) = self.sizing else {
            pixels.extend_from_slice(&image);
            return Ok([image.height(), image.width()].map(|side| side as usize));
        };
        let (start, [left, top, across, down]) = (pixels.len(), crop.of(&image, size, pass));
        pixels.resize(start + 3 * height * width, 0);
        let options =
            ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::Bilinear)).crop(left, top, across, down);
        let from =
            TypedImageRef::<U8x3>::from_buffer(image.width(), image.height(), &image).expect("it has these sizes");
        let mut to =
            TypedImage::<U8x3>::from_buffer(width as u32, height as u32, &mut pixels[start..]).expect("there is room");
        resizer.resize_typed(&from, &mut to, &options).map_err(|error| Error::file(path, error)).map(|()| size)
    }
}

impl Crop {
    /// Its left, top, width and height.
    fn of(self, image: &RgbImage, size: [usize; 2], pass: Pass) -> [f64; 4] {
        let [width, height] = [image.width(), image.height()].map(f64::from);
        let centre = |ratio: f64, share: f64| {
            let [across, down] = [width.min(height * ratio), height.min(width / ratio)].map(|side| side * share);
            [((width - across) / 2.0).floor(), ((height - down) / 2.0).floor(), across, down]
        };
        let between =
            |least: f64, most: f64| least + (most - least) * (random::next_key() >> 11) as f64 / (1u64 << 53) as f64;
        match self {
            Crop::Whole => [0.0, 0.0, width, height],
            Crop::Centre(share) => centre(size[1] as f64 / size[0] as f64, share),
            Crop::Random(_) if pass == Pass::Evaluation => Crop::Centre(CENTRAL_SHARE).of(image, size, pass),
            Crop::Random([least, most]) => {
                let attempt = |_| {
                    let (area, ratio) =
                        (between(least, most) * width * height, between(RATIOS[0].ln(), RATIOS[1].ln()).exp());
                    let [across, down] = [area * ratio, area / ratio].map(|square| square.sqrt().round().max(1.0));
                    let start = |room: f64| between(0.0, room + 1.0).floor().min(room);
                    (across <= width && down <= height)
                        .then(|| [start(width - across), start(height - down), across, down])
                };
                (0..CROP_TRIES)
                    .find_map(attempt)
                    .unwrap_or_else(|| centre((width / height).clamp(RATIOS[0], RATIOS[1]), 1.0))
            }
        }
    }
}

impl Dataset for ImageFolder {
    type Item = (Tensor, Tensor);

    fn len(&self) -> usize {
        self.samples.len()
    }

    #[track_caller]
    fn get(&self, index: usize) -> (Tensor, Tensor) {
        self.try_get(index, Pass::Training).or_panic()
    }

    fn try_get(&self, index: usize, pass: Pass) -> Result<(Tensor, Tensor)> {
        self.try_batch(&[index], pass).map(|(images, classes)| (images.squeeze(0), classes.squeeze(0)))
    }

    fn batch(&self, indices: &[usize]) -> (Tensor, Tensor) {
        self.try_batch(indices, Pass::Training).or_panic()
    }

    fn try_batch(&self, indices: &[usize], pass: Pass) -> Result<(Tensor, Tensor)> {
        let (_op, mut resizer, mut first) = (enter("Dataset::batch"), Resizer::new(), None);
        let mut pixels =
            Vec::with_capacity(self.sizing.map_or(0, |([height, width], _)| 3 * height * width * indices.len()));
        for &index in indices {
            require!(index < self.len(), "index {index} is out of range for {} samples", self.len());
            let size = self.append(index, pass, &mut resizer, &mut pixels)?;
            if *first.get_or_insert(size) != size {
                let reason = format_args!(
                    "it is {size:?}, and another image of its batch {:?}. Give the folder a size",
                    first.unwrap_or(size)
                );
                return Err(Error::file(&self.samples[index].0, reason));
            }
        }
        let ([height, width], classes) =
            (first.unwrap_or_default(), indices.iter().map(|&index| self.samples[index].1));
        let images = Tensor::from_data(pixels, [indices.len(), height, width, 3]).permute((0, 3, 1, 2));
        Ok((images, Tensor::from_data(classes.collect(), [indices.len()])))
    }
}

impl fmt::Debug for ImageFolder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ImageFolder({} images of {:?})", self.len(), self.classes)
    }
}
