//! The text, as batches of bytes and the bytes that follow them.

#[path = "../support/plain.rs"]
mod plain;

use anyhow::{Context, Result, ensure};
use include_dir::{Dir, include_dir};
use oxyfuse::{distributed::ProcessGroup, prelude::*};
use plain::plain;
use std::{fmt, path::Path};

static BUILT_IN: Dir = include_dir!("$CARGO_MANIFEST_DIR/docs");

/// The target that `cross_entropy` passes over.
const IGNORED: i64 = -100;

pub struct Corpus {
    name: String,
    training: Vec<u8>,
    validation: Vec<u8>,
    batch: usize,
    context: usize,
    device: Device,
}

impl Corpus {
    pub fn open(file: Option<&Path>, batch: usize, context: usize, device: Device) -> Result<Corpus> {
        let name = file.map_or("oxyfuse's own docs".to_owned(), |file| file.display().to_string());
        let mut training = match file {
            Some(file) => plain_if_text(std::fs::read(file).with_context(|| format!("cannot read {name}"))?),
            None => contents(&BUILT_IN),
        };
        let (length, least) = (training.len(), 2 * context);
        ensure!(
            length >= least,
            "{name} is too short: it has {length} bytes, and a context of {context} needs {least}"
        );
        let validation = training.split_off(length - length / 10);
        Ok(Corpus { name, training, validation, batch, context, device })
    }

    pub fn checksum(&self) -> u32 {
        let mut checksum = flate2::Crc::new();
        [&self.training, &self.validation].into_iter().for_each(|part| checksum.update(part));
        checksum.sum()
    }

    /// Windows from random places. They depend on the step alone, so a resumed run gets the same ones, and the
    /// ranks share them out.
    pub fn training_batch(&self, step: usize, group: &ProcessGroup) -> (Tensor, Tensor) {
        let mut rng = fastrand::Rng::with_seed(step as u64);
        let starts: Vec<usize> = (0..self.batch).map(|_| rng.usize(..self.training.len() - self.context)).collect();
        let share = self.batch / group.world_size();
        let starts = &starts[group.rank() * share..][..share];
        let [ids, targets] = [0, 1].map(|shift| {
            let windows = starts.iter().flat_map(|start| &self.training[start + shift..][..self.context]);
            windows.map(|&byte| byte.into()).collect()
        });
        self.upload(ids, targets)
    }

    /// The mean loss on every held-out byte but the first, in consecutive windows.
    pub fn validation_loss(&self, loss_of: impl Fn(&Tensor, &Tensor) -> Tensor) -> f64 {
        let (size, predicted) = (self.batch * self.context, self.validation.len() - 1);
        let padded = |bytes: &[u8], filler| {
            bytes.iter().map(|&byte| byte.into()).chain([filler].repeat(size - bytes.len())).collect()
        };
        let batches = self.validation[..predicted].chunks(size).zip(self.validation[1..].chunks(size));
        let losses = batches.map(|(ids, targets)| {
            let (inputs, labels) = self.upload(padded(ids, 0), padded(targets, IGNORED));
            loss_of(&inputs, &labels).item() * targets.len() as f64
        });
        losses.sum::<f64>() / predicted as f64
    }

    /// One context of the text.
    pub fn prompt(&self) -> &[u8] {
        &self.training[..self.context]
    }

    fn upload(&self, ids: Vec<i64>, targets: Vec<i64>) -> (Tensor, Tensor) {
        let batch = ids.len() / self.context;
        let ids = Tensor::from_data(ids, [batch, self.context]);
        (ids.to(self.device), Tensor::from_data(targets, [batch * self.context]).to(self.device))
    }
}

/// What is neither UTF-8 nor UTF-16 is learnt as it is.
fn plain_if_text(bytes: Vec<u8>) -> Vec<u8> {
    plain(&bytes).map_or(bytes, String::into_bytes)
}

fn contents(folder: &Dir) -> Vec<u8> {
    let files = folder.files().flat_map(|file| file.contents()).copied();
    files.chain(folder.dirs().flat_map(contents)).collect()
}

impl fmt::Display for Corpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes of {}", self.training.len() + self.validation.len(), self.name)
    }
}
