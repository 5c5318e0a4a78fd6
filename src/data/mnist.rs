//! Images and labels in MNIST's four files.

use super::{Dataset, rows::Rows};
use crate::{DType, Error, Result, Tensor, origin::enter, read_idx};
use std::{
    fmt,
    path::{Path, PathBuf},
};

/// MNIST, Fashion-MNIST, or another set in the same files, gzipped or not.
///
/// A sample is an `f32` image of `[1, height, width]` from zero to one, and its `i64` label.
pub struct Mnist {
    images: Rows,
    labels: Rows,
}

impl Mnist {
    /// Reads `train-images-idx3-ubyte` and `train-labels-idx1-ubyte` from a folder, each with or without `.gz`.
    pub fn train(folder: impl AsRef<Path>) -> Result<Mnist> {
        Mnist::in_folder(folder.as_ref(), "train")
    }

    /// Likewise `t10k-images-idx3-ubyte` and `t10k-labels-idx1-ubyte`.
    pub fn test(folder: impl AsRef<Path>) -> Result<Mnist> {
        Mnist::in_folder(folder.as_ref(), "t10k")
    }

    /// Reads two IDX files: bytes of `[samples, height, width]`, and an integer for each sample.
    pub fn open(images: impl AsRef<Path>, labels: impl AsRef<Path>) -> Result<Mnist> {
        let (images_path, labels_path) = (images.as_ref(), labels.as_ref());
        let (images, labels) = (read_idx(images_path)?, read_idx(labels_path)?);
        let refuse = |path: &Path, found: &Tensor, wanted: &str| {
            Err(Error::file(path, format_args!("it holds {}{:?}, not {wanted}", found.dtype(), found.shape())))
        };
        if images.ndim() != 3 || images.dtype() != DType::U8 {
            return refuse(images_path, &images, "images of u8[samples, height, width]");
        }
        if *labels.shape() != [images.size(0)] || !labels.dtype().is_integer() {
            return refuse(labels_path, &labels, &format!("an integer for each of the {} images", images.size(0)));
        }
        let rows = |path: &Path, tensor: Tensor| Rows::try_of(&tensor).map_err(|error| Error::file(path, error));
        Ok(Mnist {
            images: rows(images_path, images.unsqueeze(1))?,
            labels: rows(labels_path, labels.to_dtype(DType::I64))?,
        })
    }

    fn in_folder(folder: &Path, set: &str) -> Result<Mnist> {
        let find = |name: String| -> Result<PathBuf> {
            let found = [folder.join(&name), folder.join(format!("{name}.gz"))].into_iter().find(|path| path.is_file());
            found.ok_or_else(|| Error::file(folder.join(name), "there is no such file, with or without .gz"))
        };
        Mnist::open(find(format!("{set}-images-idx3-ubyte"))?, find(format!("{set}-labels-idx1-ubyte"))?)
    }

    #[track_caller]
    fn pixels(&self, indices: &[usize], shape: &[usize]) -> Tensor {
        let mut pixels = Vec::with_capacity(shape.iter().product());
        for &index in indices {
            pixels.extend(self.images.bytes_of(index).iter().map(|&byte| f32::from(byte) / 255.0));
        }
        Tensor::from_vec(pixels, shape)
    }
}

impl Dataset for Mnist {
    type Item = (Tensor, Tensor);

    fn len(&self) -> usize {
        self.labels.len()
    }

    fn never_draws(&self) -> bool {
        true
    }

    #[track_caller]
    fn get(&self, index: usize) -> (Tensor, Tensor) {
        let _op = enter("Dataset::get");
        (self.pixels(&[index], &self.images.stacked_shape(1)[1..]), self.labels.row(index))
    }

    fn batch(&self, indices: &[usize]) -> (Tensor, Tensor) {
        let _op = enter("Dataset::batch");
        (self.pixels(indices, &self.images.stacked_shape(indices.len())), self.labels.select(indices))
    }
}

impl fmt::Debug for Mnist {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mnist").field(&self.images.stacked_shape(self.len())).finish()
    }
}
