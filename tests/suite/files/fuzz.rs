//! A mutation fuzzer for each reader. Whatever the input, it must load or give an error that names a file.
//!
//! `FUZZ_SECONDS` makes each run that long, from a random seed unless `FUZZ_SEED` gives one.

use super::{forge::*, limited::*};
use fastrand::Rng;
use oxyfuse::{
    models::{AutoLanguageModel, Gpt2, Llama, ResNet},
    prelude::*,
};
use serde_json::{Value, json};
use std::{
    collections::HashSet,
    fs,
    io::Read,
    path::Path,
    time::{Duration, Instant},
};

const QUICK_INPUTS: usize = 600;
const LARGEST_CORPUS: usize = 2000;

const EDGES: [u64; 16] =
    [0, 1, 2, 3, 16, 17, 255, 65535, 1 << 22, 1 << 31, (1 << 32) - 1, 1 << 40, 1 << 48, 1 << 61, 1 << 63, u64::MAX];
/// Pieces of pickles and of .npy headers, between spaces.
const TOKENS: &[u8] = b"( ) ] } t N Q R a b e s u \x85 \x86 \x87 \x88 \x93 \x94 q\x01 h\x01 h\x02 K\x00 K\x01 K\x09 \
    ccollections\nOrderedDict\n ctorch\nBoolStorage\n ctorch\nuint16\n ctorch._utils\n_rebuild_parameter\n \
    0 1 o \x81 \x92 \x96 \x8b I01\n L7L\n ctorch\nSize\n ctorch\nComplexFloatStorage\n ctorch._utils\n_rebuild_qtensor\n \
    <U2 |O <c8 [( , 0, 1,1,1,1,1,1,1,1, ' True False <f2 >i8 |b1 L - \xef\xbb\xbf \r\n";

/// A file in layers, so that a change to an inner one gets past the checksums and lengths around it.
#[derive(Clone)]
enum Input {
    Bytes(Vec<u8>),
    Json(Value),
    Gzip(Box<Input>),
    Npy { header: Vec<u8>, data: Vec<u8> },
    Safetensors { header: Value, data: Vec<u8> },
    Zip(Files),
}

type Files = Vec<(String, Input)>;

impl Input {
    fn parse(bytes: Vec<u8>) -> Input {
        let config = zip::read::Config { archive_offset: zip::read::ArchiveOffset::Known(0) };
        if let Ok(mut zip) = zip::ZipArchive::with_config(config, std::io::Cursor::new(&bytes)) {
            let names: Vec<String> = zip.file_names().map(|name| name.unwrap().into_owned()).collect();
            let entries = names.into_iter().map(|name| {
                let mut contents = Vec::new();
                zip.by_name_with_options(&name, zip::ZipReadOptions::new().ignore_crc32(true))
                    .unwrap()
                    .read_to_end(&mut contents)
                    .unwrap();
                (name, Input::parse(contents))
            });
            Input::Zip(entries.collect())
        } else if bytes.starts_with(b"\x93NUMPY\x01") {
            let (header, data) = bytes[10..].split_at(u16::from_le_bytes([bytes[8], bytes[9]]).into());
            Input::Npy { header: header.trim_ascii().to_vec(), data: data.to_vec() }
        } else if bytes.get(4..9) == Some(b"\0\0\0\0{") {
            let (header, data) = bytes[8..].split_at(u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize);
            Input::Safetensors { header: serde_json::from_slice(header).unwrap(), data: data.to_vec() }
        } else {
            serde_json::from_slice(&bytes).ok().filter(Value::is_object).map_or(Input::Bytes(bytes), Input::Json)
        }
    }

    fn bytes(&self) -> Vec<u8> {
        match self {
            Input::Bytes(bytes) => bytes.clone(),
            Input::Json(value) => value.to_string().into_bytes(),
            Input::Gzip(inner) => gzip(&inner.bytes()),
            Input::Npy { header, data } => {
                [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header, data].concat()
            }
            Input::Safetensors { header, data } => safetensors(header.to_string().as_bytes(), data),
            Input::Zip(entries) => {
                let contents: Vec<Vec<u8>> = entries.iter().map(|(_, input)| input.bytes()).collect();
                let entries: Vec<_> =
                    entries.iter().zip(&contents).map(|(entry, bytes)| (&*entry.0, &bytes[..])).collect();
                // Deflating is slow, so only the smallest archives get it.
                if entries.len() <= 2 { zipped(&entries) } else { archive(&entries, zip::CompressionMethod::Stored) }
            }
        }
    }

    fn mutate(&mut self, rng: &mut Rng) {
        if rng.u8(..10) == 0 {
            *self = Input::Bytes(self.bytes());
        }
        match self {
            // Its header is a small part of it, and is followed by its data with no length between.
            Input::Bytes(bytes) if bytes.starts_with(b"GGUF") && rng.u8(..8) > 0 => {
                let (length, data) = (bytes.len(), bytes.split_off(bytes.len().min(1 << rng.u8(9..12))));
                mutate_bytes(bytes, rng);
                bytes.extend(data);
                bytes.resize(length, 0);
            }
            Input::Bytes(bytes) => mutate_bytes(bytes, rng),
            Input::Json(value) => mutate_json(value, rng),
            Input::Gzip(inner) => inner.mutate(rng),
            Input::Npy { header, data } => mutate_bytes(if rng.u8(..5) == 0 { data } else { header }, rng),
            Input::Safetensors { data, .. } if rng.bool() => {
                let at = rng.usize(..data.len() / 4) * 4;
                data[at..].iter_mut().zip(edge(rng).to_le_bytes()).for_each(|(old, new)| *old = new);
            }
            Input::Safetensors { header, .. } => mutate_json(header, rng),
            Input::Zip(entries) => mutate_one(entries, ".pkl", rng),
        }
    }
}

/// Mostly the one whose name has this ending.
fn mutate_one(files: &mut Files, ending: &str, rng: &mut Rng) {
    let favourite = files.iter().position(|(name, _)| name.ends_with(ending)).filter(|_| rng.u8(..4) > 0);
    let at = favourite.unwrap_or(rng.usize(..files.len()));
    files[at].1.mutate(rng);
}

fn edge(rng: &mut Rng) -> u64 {
    if rng.bool() { rng.u64(..10) } else { EDGES[rng.usize(..EDGES.len())].wrapping_sub(rng.u64(..2)) }
}

fn mutate_bytes(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let span = |rng: &mut Rng| {
        let start = rng.usize(..=bytes.len());
        start..bytes.len().min(start + rng.usize(..24))
    };
    let (place, other, number) = (span(rng), span(rng), edge(rng));
    let (at, width) = (place.start, 1 << rng.u8(..4));
    let next = |wanted: fn(&u8) -> bool| bytes[at..].iter().position(wanted).map_or(at, |ahead| at + ahead);
    let (start, removed, new) = match rng.u8(..12) {
        0 => (at, 1, vec![rng.u8(..)]),
        1 => (at, 1, vec![bytes.get(at).unwrap_or(&0) ^ (1 << rng.u8(..8))]),
        2 => (at, if rng.u8(..4) == 0 { bytes.len() } else { place.len() }, Vec::new()),
        3 => (at, if rng.bool() { 0 } else { other.len() }, bytes[other].to_vec()),
        4 => (at, 0, bytes[place].repeat(rng.usize(1..20))),
        5 => (at, width, number.to_le_bytes()[..width].to_vec()),
        6 => (at, width, number.to_be_bytes()[8 - width..].to_vec()),
        7 => (next(u8::is_ascii_digit), 1, number.to_string().into_bytes()),
        // A pickle's small integer becomes a long one.
        8 | 9 => (next(|&byte| byte == b'K'), 2, [b"\x8a\x08", &number.to_le_bytes()[..]].concat()),
        _ => {
            let tokens: Vec<&[u8]> = TOKENS.split(|&byte| byte == b' ').collect();
            let token = tokens[rng.usize(..tokens.len())];
            (at, if rng.bool() { 0 } else { token.len() }, token.to_vec())
        }
    };
    bytes.splice(start..bytes.len().min(start + removed), new);
}

fn mutate_json(value: &mut Value, rng: &mut Rng) {
    const WORDS: &str = "F32 I32 U32 F64 I64 U64 F16 BF16 BOOL F4 C64 linear llama3 resnet152 . .. config.json \0";
    match (value, rng.u8(..10)) {
        (Value::Object(fields), choice) if !fields.is_empty() => {
            let [key, other] = [(); 2].map(|()| fields.keys().nth(rng.usize(..fields.len())).unwrap().clone());
            match choice {
                0 => drop(fields.remove(&key)),
                // Two tensors can change places and leave the offsets valid.
                1 => {
                    let moved = fields[&key].clone();
                    fields[&key] = std::mem::replace(&mut fields[&other], moved);
                }
                _ => mutate_json(&mut fields[&key], rng),
            }
        }
        (Value::Array(items), 0..=2) => items.insert(0, json!(edge(rng))),
        (Value::Array(items), 3..=8) if !items.is_empty() => {
            let at = rng.usize(..items.len());
            mutate_json(&mut items[at], rng);
        }
        (Value::Bool(flag), 0..=7) => *flag = !*flag,
        (Value::String(text), 0..=7) => *text = rng.choice(WORDS.split(' ').collect::<Vec<_>>()).unwrap().to_owned(),
        (value, 0..=7) => *value = json!(edge(rng)),
        (value, _) => {
            *value = rng.choice([json!(null), json!(-1), json!(1e308), json!(5e-324), json!([]), json!({})]).unwrap();
        }
    }
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect(name))
}

/// Writes mutations of the `samples` into a folder, and has `read` take each. It runs in a child with little memory, so
/// that even an abort leaves the input behind.
fn fuzz(samples: impl FnOnce(&Path) -> Vec<Files>, read: impl Fn(&Path) -> Result<()>) {
    let duration = setting("FUZZ_SECONDS").map(Duration::from_secs);
    let seed = setting("FUZZ_SEED").unwrap_or(if duration.is_some() { fastrand::u64(..) } else { 0 });
    let Some(folder) = child_folder() else {
        let folder = tempfile::tempdir().unwrap();
        return match outcome(child(LITTLE_MEMORY, folder.path()).env("FUZZ_SEED", seed.to_string())) {
            Ok(report) => print!("{report}"),
            Err(report) => panic!("{report}\nFUZZ_SEED={seed}; the input is in {}", folder.keep().display()),
        };
    };
    let (mut corpus, mut rng, start) = (samples(&folder), Rng::with_seed(seed), Instant::now());
    let (originals, mut outcomes, mut inputs, mut loaded) = (corpus.len(), HashSet::new(), 0, 0);
    while duration.map_or(inputs < QUICK_INPUTS, |duration| start.elapsed() < duration) {
        let choices = if rng.bool() { originals } else { corpus.len() };
        let mut files = corpus[rng.usize(..choices)].clone();
        (0..1 << rng.u8(..3).saturating_sub(rng.u8(..2))).for_each(|_| mutate_one(&mut files, "config.json", &mut rng));
        fs::read_dir(&folder).unwrap().for_each(|entry| fs::remove_file(entry.unwrap().path()).unwrap());
        files.iter().for_each(|(name, input)| fs::write(folder.join(name), input.bytes()).unwrap());
        let cause = match read(&folder) {
            Ok(()) => String::new(),
            Err(Error::File { path, reason, .. }) if path.starts_with(&folder) && !reason.is_empty() => reason,
            Err(error) => panic!("the error names no file or no cause: {error}"),
        };
        (inputs, loaded) = (inputs + 1, loaded + usize::from(cause.is_empty()));
        // A new wording stands in for new coverage, and an input that still loads is a new place to start from.
        let wording: String = cause.split(' ').filter(|word| word.bytes().all(|b| b.is_ascii_lowercase())).collect();
        if outcomes.insert(wording) || (cause.is_empty() && rng.u8(..20) == 0) {
            corpus.push(files);
            if corpus.len() > LARGEST_CORPUS {
                corpus.swap_remove(rng.usize(originals..corpus.len()));
            }
        }
    }
    println!("seed {seed}: {inputs} inputs, of which {loaded} loaded; {} kinds of outcome", outcomes.len());
    assert!(loaded > 0 && outcomes.len() > 5, "the mutations do not reach the parser");
}

fn file(name: &str, source: impl AsRef<Path>) -> (String, Input) {
    (name.to_owned(), Input::parse(fs::read(Path::new("tests/fixtures").join(source)).unwrap()))
}

/// Whatever loads must also compute, or name the file.
fn read_tensors(path: &Path) -> Result<()> {
    for tensor in load_tensors(path)?.values().filter(|tensor| tensor.numel() <= 4096) {
        match tensor.try_to_data::<f64>() {
            Ok(values) => assert_eq!(values.len(), tensor.numel()),
            Err(error) => assert!(matches!(&error, Error::File { path: named, .. } if named == path), "{error}"),
        }
    }
    Ok(())
}

#[test]
fn no_safetensors_file_is_a_crash() {
    let names = ["format-1.safetensors", "format-2.safetensors", "checkpoint-1.safetensors"];
    let samples = |_: &Path| names.map(|name| vec![file("a.safetensors", name)]).into();
    fuzz(samples, |folder| read_tensors(&folder.join("a.safetensors")));
}

#[test]
fn no_pytorch_file_is_a_crash() {
    let plain =
        ["views.pt", "views-legacy.pth", "dtypes.bin", "cnn.pt", "module.pt"].map(|name| format!("files/{name}"));
    let ordinary = ["checkpoint_epoch_0010", "protocol-1-legacy", "protocol-5-no-crc", "module-legacy", "dataclass"];
    let names = plain.into_iter().chain(ordinary.map(|name| format!("ordinary/{name}.pt")));
    let samples = |_: &Path| names.map(|name| vec![file("a.pt", name)]).collect();
    fuzz(samples, |folder| read_tensors(&folder.join("a.pt")));
}

#[test]
fn no_numpy_file_is_a_crash() {
    let plain = ["plain.npy", "fortran-big-endian.npy", "shapes.npz", "dtypes.npz"].map(|name| format!("files/{name}"));
    let names = plain.into_iter().chain(["ordinary/mixed.npz".to_owned()]);
    let samples = |_: &Path| names.map(|name| vec![file("a.npy", name)]).collect();
    fuzz(samples, |folder| read_tensors(&folder.join("a.npy")));
}

#[test]
fn no_idx_file_is_a_crash() {
    let pair = |wrap: fn(Vec<u8>) -> Input, count: u32, code: u8, size: usize| {
        let images = idx(8, &[count, 2, 1], &vec![9; 2 * count as usize]);
        let labels = idx(code, &[count], &vec![1; size * count as usize]);
        vec![("images".to_owned(), wrap(images)), ("labels".to_owned(), wrap(labels))]
    };
    let gzipped = |bytes| Input::Gzip(Box::new(Input::Bytes(bytes)));
    let samples = vec![pair(Input::Bytes, 3, 0x08, 1), pair(gzipped, 2, 0x0C, 4), pair(Input::Bytes, 0, 0x0B, 2)];
    fuzz(
        |_| samples,
        |folder| {
            let mnist = Mnist::open(folder.join("images"), folder.join("labels"))?;
            let (images, labels) = mnist.batch(&(0..mnist.len()).collect::<Vec<_>>());
            assert_eq!(images.size(0), labels.numel());
            Ok(())
        },
    );
}

#[test]
fn no_pretrained_folder_is_a_crash() {
    let folder_of = |model: &str| {
        let entries = fs::read_dir(format!("tests/fixtures/pretrained/{model}")).unwrap();
        let mut names: Vec<String> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names.iter().map(|name| file(name, format!("pretrained/{model}/{name}"))).collect::<Files>()
    };
    let samples = |_: &Path| {
        // A ResNet's weights are too large to keep, so it gets only as far as their names.
        let mut resnet = folder_of("gpt2");
        resnet[0].1 = Input::Json(json!({"architecture": "resnet18", "num_classes": 10, "global_pool": "avg"}));
        vec![folder_of("gpt2"), folder_of("llama"), folder_of("llama3"), resnet]
    };
    fuzz(samples, |folder| {
        let config = String::from_utf8_lossy(&fs::read(folder.join("config.json")).unwrap()).into_owned();
        let ids = Tensor::from_data(vec![0i64], [1, 1]);
        let logits = if config.contains("\"architecture\"") {
            return ResNet::from_pretrained(folder).map(drop);
        } else if config.contains("n_embd") {
            Gpt2::from_pretrained(folder)?.forward(&ids)
        } else {
            Llama::from_pretrained(folder)?.forward(&ids)
        };
        assert_eq!(logits.shape()[..2], [1, 1]);
        Ok(())
    });
}

fn run_language_model(path: &Path) -> Result<()> {
    let logits = AutoLanguageModel::from_pretrained(path)?.forward(&Tensor::from_data(vec![0i64], [1, 1]));
    logits.try_to_data::<f32>().map(drop)
}

#[test]
fn no_gguf_file_is_a_crash() {
    let names = ["blocks", "llama", "qwen2", "gemma2"];
    let samples = |_: &Path| names.map(|name| vec![file("a.gguf", format!("quantized/{name}.gguf"))]).into();
    fuzz(samples, |folder| {
        let path = folder.join("a.gguf");
        let as_tensors = read_tensors(&path);
        run_language_model(&path).or_else(|error| as_tensors.and(Err(error)))
    });
}

#[test]
fn no_quantized_folder_is_a_crash() {
    let samples = |folder: &Path| {
        let files =
            |source: &Path| ["config.json", "model.safetensors"].map(|name| file(name, source.join(name))).into();
        let model = AutoLanguageModel::from_pretrained("tests/fixtures/quantized/gptq-4").unwrap();
        model.save_pretrained(folder).unwrap();
        ["quantized/gptq-4".as_ref(), "quantized/awq".as_ref(), folder].map(files).into()
    };
    fuzz(samples, run_language_model);
}

#[test]
fn no_checkpoint_is_a_crash() {
    let fit = |folder: &Path| {
        let (model, points) = (Linear::new(2, 1), TensorDataset::new(Tensor::ones([4, 2]), Tensor::ones([4, 1])));
        let mut optimizer = Adam::new(model.parameters(), 0.1);
        let trainer = Trainer::new(&model, &mut optimizer, mse_loss).epochs(2).progress(false);
        trainer.checkpoint(folder.join("run")).fit(&DataLoader::new(points, 2).shuffle(true)).map(drop)
    };
    let samples = |folder: &Path| {
        manual_seed(0);
        fit(folder).unwrap();
        vec![vec![file("run", folder.join("run"))]]
    };
    fuzz(samples, fit);
}
