//! A model's stored tensors, with the several that make up a quantised weight as one.

use super::{
    gguf::Converted,
    gptq::{PARTS, Scheme},
    shards::{self, Shard},
};
use crate::{
    Device, Result, Tensor,
    io::{Config, blame},
    nn::packed_state::{FORMAT, ORDER, checked, format_in},
};
use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

pub(super) struct Files {
    /// The one file, or the index of the shards.
    pub path: PathBuf,
    pub tensors: BTreeMap<String, Stored>,
    shards: Vec<Shard>,
    gguf: Option<Converted>,
}

#[derive(Clone)]
pub(super) struct Stored {
    pub shape: Vec<usize>,
    /// It is a bias of zeros, which GPTQ's first tools gave every layer.
    pub is_idle: bool,
    form: Form,
}

/// A shard, and a name in it.
type Place = (usize, String);

#[derive(Clone)]
enum Form {
    Plain(Place),
    Gguf(String),
    /// Words, their format and any order.
    Own([Place; 2], Option<Place>),
    Gptq(Scheme, [Place; 3], Option<Place>),
}

impl Stored {
    fn new(shape: &[usize], form: Form) -> Stored {
        Stored { shape: shape.to_vec(), is_idle: false, form }
    }

    pub fn is_plain(&self) -> bool {
        matches!(self.form, Form::Plain(_))
    }
}

impl Files {
    pub fn open(config: &Config) -> Result<Files> {
        let (path, shards, gguf) = match config.container() {
            Some(file) => (file.path().to_owned(), Vec::new(), Some(Converted::new(file)?)),
            None => shards::open(config).map(|(path, shards)| (path, shards, None))?,
        };
        let plain = shards.iter().enumerate().flat_map(|(at, shard)| {
            shard
                .shapes()
                .into_iter()
                .map(move |(name, shape)| (name.clone(), Stored::new(&shape, Form::Plain((at, name)))))
        });
        let converted = gguf.iter().flat_map(|gguf| {
            let stored =
                |own: &str| Stored::new(gguf.file.shape(own).expect("it is there"), Form::Gguf(own.to_owned()));
            gguf.names().map(move |(name, own)| (name, stored(own)))
        });
        let found = Vec::from_iter(plain.chain(converted));
        let mut files = Files { path, tensors: BTreeMap::new(), shards, gguf };
        found.into_iter().try_for_each(|(name, stored)| files.add(name, stored))?;
        let ending_in = |files: &Files, end: &str| {
            Vec::from_iter(files.tensors.keys().filter_map(|name| Some(name.strip_suffix(end)?.to_owned())))
        };
        if !files.is_gguf() {
            ending_in(&files, FORMAT).into_iter().try_for_each(|name| files.join_own(name))?;
        }
        if let Some(scheme) = Scheme::read(config)? {
            ending_in(&files, ".qweight").into_iter().try_for_each(|layer| files.join_gptq(scheme, &layer))?;
        }
        Ok(files)
    }

    pub fn is_gguf(&self) -> bool {
        self.gguf.is_some()
    }

    pub fn path_of(&self, stored: &Stored) -> &Path {
        if let Form::Plain((shard, _)) = stored.form { self.shards[shard].path() } else { &self.path }
    }

    fn add(&mut self, name: String, stored: Stored) -> Result<()> {
        match self.tensors.insert(name.clone(), stored) {
            Some(_) => Err(blame(&self.path, format_args!("{name} is stored twice"))),
            None => Ok(()),
        }
    }

    /// Takes a tensor off the list.
    fn part(&mut self, name: &str) -> Result<Place> {
        match self.tensors.remove(name) {
            Some(Stored { form: Form::Plain(place), .. }) => Ok(place),
            _ => Err(blame(&self.path, format_args!("{name} is missing"))),
        }
    }

    fn join_own(&mut self, name: String) -> Result<()> {
        let [words, format, order] = ["", FORMAT, ORDER].map(|end| self.part(&format!("{name}{end}")));
        let (words, format) = (words?, format?);
        let Some((_, shape)) = format_in(&self.at(&format, Device::Cpu)?)? else {
            return Err(blame(&self.path, format_args!("{name} is quantised in an unknown format")));
        };
        self.add(name, Stored::new(&shape, Form::Own([words, format], order.ok())))
    }

    fn join_gptq(&mut self, scheme: Scheme, layer: &str) -> Result<()> {
        let Some(shape) = scheme.shape(&self.tensors[&format!("{layer}.qweight")].shape) else {
            return Err(blame(&self.path, format_args!("{layer}.qweight is no matrix")));
        };
        let [codes, zeros, scales, groups] = PARTS.map(|part| self.part(&format!("{layer}.{part}")));
        let bias = format!("{layer}.bias");
        if let Some(stored) = self.tensors.get(&bias) {
            let is_idle = self.read(stored, Device::Cpu)?.try_to_data::<f32>()?.iter().all(|&x| x == 0.0);
            self.tensors.entry(bias).and_modify(|stored| stored.is_idle = is_idle);
        }
        self.add(
            format!("{layer}.weight"),
            Stored::new(&shape, Form::Gptq(scheme, [codes?, zeros?, scales?], groups.ok())),
        )
    }

    fn at(&self, (shard, name): &Place, device: Device) -> Result<Tensor> {
        self.shards[*shard].read(name, device)
    }

    /// A quantised one is a pending unpacking.
    pub fn read(&self, stored: &Stored, device: Device) -> Result<Tensor> {
        let host = |place: &Place| self.at(place, Device::Cpu);
        let refuse =
            |(shard, name): &Place, what: &str| blame(self.shards[*shard].path(), format_args!("{name} {what}"));
        let packed = match &stored.form {
            Form::Plain(place) => return self.at(place, device),
            Form::Gguf(name) => return self.gguf.as_ref().expect("the name is from it").read(name, device),
            Form::Own([words, format], order) => {
                let order = order.as_ref().map(host).transpose()?;
                checked(host(words)?, &host(format)?, order, |what| refuse(words, what))?.to(device)?
            }
            Form::Gptq(scheme, [codes, zeros, scales], groups) => {
                let (parts, groups) =
                    ([host(codes)?, host(zeros)?, host(scales)?], groups.as_ref().map(host).transpose()?);
                scheme.pack(parts, groups, device, |what| refuse(codes, what))?
            }
        };
        Ok(packed.tensor())
    }

    /// Frees a tensor that will not be read again.
    pub fn release(&mut self, stored: &Stored) {
        if let Form::Plain((shard, name)) | Form::Gptq(_, [(shard, name), ..], _) = &stored.form {
            self.shards[*shard].release(name);
        }
    }
}
