//! Event files for TensorBoard.

use crate::{
    DType, Device, Error, Result, Tensor,
    origin::{enter, fail},
};
use prost::Message;
use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process,
    sync::atomic::{AtomicUsize, Ordering},
    time::{SystemTime, UNIX_EPOCH},
};

const BUCKETS: usize = 64;
/// `SessionLog.START`
const START: i32 = 1;

// The fields that are written of TensorBoard's messages of these names.

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
    #[prost(message, optional, tag = "4")]
    image: Option<Image>,
    #[prost(message, optional, tag = "5")]
    histo: Option<Histogram>,
}

#[derive(Message)]
struct Image {
    #[prost(int32, tag = "1")]
    height: i32,
    #[prost(int32, tag = "2")]
    width: i32,
    #[prost(int32, tag = "3")]
    colorspace: i32,
    #[prost(bytes, tag = "4")]
    encoded_image_string: Vec<u8>,
}

#[derive(Message)]
struct Histogram {
    #[prost(double, tag = "1")]
    min: f64,
    #[prost(double, tag = "2")]
    max: f64,
    #[prost(double, tag = "3")]
    num: f64,
    #[prost(double, tag = "4")]
    sum: f64,
    #[prost(double, tag = "5")]
    sum_squares: f64,
    #[prost(double, repeated, tag = "6")]
    bucket_limit: Vec<f64>,
    #[prost(double, repeated, tag = "7")]
    bucket: Vec<f64>,
}

/// Writes scalars, histograms and images for `tensorboard --logdir FOLDER`. It needs the feature `tensorboard`.
///
/// Each call reaches the file before it returns, and waits for any tensor that it is given.
#[derive(Debug)]
pub struct SummaryWriter {
    file: File,
    path: PathBuf,
}

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

impl SummaryWriter {
    /// Starts a new file in the folder, which is made if it is missing.
    pub fn new(folder: impl AsRef<Path>) -> Result<SummaryWriter> {
        static WRITERS: AtomicUsize = AtomicUsize::new(0);
        let (folder, number) = (folder.as_ref(), WRITERS.fetch_add(1, Ordering::Relaxed));
        // TensorBoard reads a folder's files in the order of their names.
        let path = folder.join(format!("events.out.tfevents.{:.6}.oxyfuse.{}.{number}", now(), process::id()));
        let file = fs::create_dir_all(folder)
            .and_then(|()| File::create_new(&path))
            .map_err(|error| Error::file(&path, error))?;
        let writer = SummaryWriter { file, path };
        writer.write(Event { file_version: Some("brain.Event:2".to_owned()), ..Event::default() }).map(|()| writer)
    }

    /// Hides what earlier files have from this step on, for a run that resumes there.
    pub fn purge_from(&self, step: usize) -> Result<()> {
        self.write(Event { step: step as i64, session_log: Some(SessionLog { status: START }), ..Event::default() })
    }

    /// A point of a curve.
    pub fn add_scalar(&self, tag: &str, value: f64, step: usize) -> Result<()> {
        self.add(tag, step, Value { simple_value: Some(value as f32), ..Value::default() })
    }

    /// How the finite elements are spread, in 64 buckets.
    pub fn add_histogram(&self, tag: &str, values: &Tensor, step: usize) -> Result<()> {
        let mut values: Vec<f64> = values.detach().to(Device::Cpu).try_to_data()?;
        values.retain(|value| value.is_finite());
        let [min, max] = [f64::min, f64::max].map(|pick| values.iter().copied().reduce(pick).unwrap_or(0.0));
        let (width, mut bucket) = ((max - min) / BUCKETS as f64, vec![0.0; if min < max { BUCKETS } else { 1 }]);
        values.iter().for_each(|value| bucket[(((value - min) / width) as usize).min(BUCKETS - 1)] += 1.0);
        let bucket_limit = (1..bucket.len()).map(|at| min + width * at as f64).chain([max]).collect();
        let (num, sum, sum_squares) =
            (values.len() as f64, values.iter().sum(), values.iter().map(|value| value * value).sum());
        self.add(
            tag,
            step,
            Value {
                histo: Some(Histogram { min, max, num, sum, sum_squares, bucket_limit, bucket }),
                ..Value::default()
            },
        )
    }

    /// `[height, width]`, or `[channels, height, width]` with one, three or four channels: bytes, or floats from zero to one.
    #[track_caller]
    pub fn add_image(&self, tag: &str, image: &Tensor, step: usize) -> Result<()> {
        let (_op, image) = (enter("add_image"), if image.ndim() == 2 { image.unsqueeze(0) } else { image.clone() });
        let (colour, [channels, height, width]) = match *image.shape() {
            [1, height @ (1..), width @ (1..)] => (png::ColorType::Grayscale, [1, height, width]),
            [3, height @ (1..), width @ (1..)] => (png::ColorType::Rgb, [3, height, width]),
            [4, height @ (1..), width @ (1..)] => (png::ColorType::Rgba, [4, height, width]),
            _ => fail!("{:?} is not [channels, height, width] with 1, 3 or 4 channels", image.shape()),
        };
        let bytes = if image.dtype() == DType::U8 {
            image
        } else {
            (image.detach().to_dtype(DType::F32).clamp(0, 1) * 255.0).round()
        };
        let (pixels, mut encoded_image_string) = (bytes.permute((1, 2, 0)).try_to_data::<u8>()?, Vec::new());
        let mut encoder = png::Encoder::new(&mut encoded_image_string, width as u32, height as u32);
        encoder.set_color(colour);
        let encoded = encoder
            .write_header()
            .and_then(|mut picture| picture.write_image_data(&pixels).and_then(|()| picture.finish()));
        encoded.map_err(|error| Error::file(&self.path, error))?;
        let image =
            Image { height: height as i32, width: width as i32, colorspace: channels as i32, encoded_image_string };
        self.add(tag, step, Value { image: Some(image), ..Value::default() })
    }

    fn add(&self, tag: &str, step: usize, value: Value) -> Result<()> {
        let summary = Summary { value: vec![Value { tag: tag.to_owned(), ..value }] };
        self.write(Event { step: step as i64, summary: Some(summary), ..Event::default() })
    }

    /// A record is its length and its bytes, each followed by its checksum.
    fn write(&self, event: Event) -> Result<()> {
        let checksum = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
        let bytes = Event { wall_time: now(), ..event }.encode_to_vec();
        let length = (bytes.len() as u64).to_le_bytes();
        let record = [&length[..], &checksum(&length), &bytes, &checksum(&bytes)].concat();
        (&self.file).write_all(&record).map_err(|error| Error::file(&self.path, error))
    }
}
