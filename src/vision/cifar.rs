//! CIFAR-10 and CIFAR-100, in their binary versions.

use crate::{Error, Result, Tensor, TensorDataset};
use std::{fs, path::Path};

const IMAGE_BYTES: usize = 3 * 32 * 32;

/// Reads CIFAR-10 or CIFAR-100 from the folder of its unpacked binary version. The files there say which it is.
///
/// A sample is `[3, 32, 32]` bytes and its class as an `i64`, which for CIFAR-100 is the fine one.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Cifar;

impl Cifar {
    /// From `data_batch_1.bin` to `data_batch_5.bin`, or `train.bin`.
    pub fn train(folder: impl AsRef<Path>) -> Result<TensorDataset> {
        read(folder.as_ref(), &[1, 2, 3, 4, 5].map(|number| format!("data_batch_{number}.bin")), "train.bin")
    }

    /// From `test_batch.bin`, or `test.bin`.
    pub fn test(folder: impl AsRef<Path>) -> Result<TensorDataset> {
        read(folder.as_ref(), &["test_batch.bin".to_owned()], "test.bin")
    }
}

fn read(folder: &Path, of_ten: &[String], of_hundred: &str) -> Result<TensorDataset> {
    let (names, label_bytes, classes) = match [&*of_ten[0], of_hundred].map(|name| folder.join(name).is_file()) {
        [true, _] => (of_ten, 1, 10),
        [_, true] => (&[of_hundred.to_owned()][..], 2, 100),
        _ => {
            return Err(Error::file(
                folder,
                format_args!(
                    "it has neither {} nor {of_hundred}. CIFAR's binary version is needed, not its Python one",
                    of_ten[0]
                ),
            ));
        }
    };
    let (mut pixels, mut labels) = (Vec::new(), Vec::new());
    for path in names.iter().map(|name| folder.join(name)) {
        let bytes = fs::read(&path).map_err(|error| Error::file(&path, error))?;
        let size = label_bytes + IMAGE_BYTES;
        let records = bytes.chunks(size);
        if bytes.is_empty() || records.clone().any(|record| record.len() < size || record[label_bytes - 1] >= classes) {
            return Err(Error::file(path, format_args!("it is cut short, or is not a file of CIFAR-{classes}")));
        }
        for record in records {
            labels.push(i64::from(record[label_bytes - 1]));
            pixels.extend_from_slice(&record[label_bytes..]);
        }
    }
    Ok(TensorDataset::new(
        Tensor::from_data(pixels, [labels.len(), 3, 32, 32]),
        Tensor::from_slice(&labels, [labels.len()]),
    ))
}
