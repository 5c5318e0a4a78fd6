//! A mutation fuzzer. Whatever the file, it must load and run, or give an error that no stray panic has made.
//!
//! `FUZZ_SECONDS` makes it that long, from a random seed unless `FUZZ_SEED` gives one. `ONNX_CASES` adds its models.

use super::{forge::*, importing};
use crate::files::limited::*;
use fastrand::Rng;
use oxyfuse::{onnx::Model, prelude::*};
use std::{
    collections::{BTreeMap, HashSet},
    fs,
    path::Path,
    sync::Mutex,
    time::{Duration, Instant},
};

const QUICK_INPUTS: usize = 600;
const EDGES: [i64; 11] = [16, 17, 255, 65535, 1 << 22, 1 << 31, 1 << 40, 1 << 48, 1 << 62, i64::MAX, i64::MIN];

#[derive(Clone, Copy)]
enum Kind {
    Model,
    Graph,
    Node,
    Attribute,
    Function,
    Plain,
}

fn parse(mut bytes: &[u8], kind: Kind) -> Message {
    fn number(bytes: &mut &[u8]) -> u64 {
        let digits = bytes.split_off(..=bytes.iter().position(|&byte| byte < 0x80).unwrap()).unwrap();
        digits.iter().rfold(0, |number, &byte| number << 7 | u64::from(byte & 0x7f))
    }
    let mut message = Message::default();
    while !bytes.is_empty() {
        let key = number(&mut bytes);
        let inner = match (kind, key >> 3) {
            (Kind::Model, 7) | (Kind::Attribute, 6) => Some(Kind::Graph),
            (Kind::Model, 25) => Some(Kind::Function),
            (Kind::Graph, 1) | (Kind::Function, 7) => Some(Kind::Node),
            (Kind::Node, 5) => Some(Kind::Attribute),
            (Kind::Model, 8) | (Kind::Graph, 5 | 11 | 12) | (Kind::Attribute, 5) => Some(Kind::Plain),
            _ => None,
        };
        let field = match key & 7 {
            0 => Field::Int(number(&mut bytes) as i64),
            5 => Field::Float(f32::from_le_bytes(bytes.split_off(..4).unwrap().try_into().unwrap())),
            // Without their types, the inputs may be anything.
            _ => match (number(&mut bytes) as usize, kind, key >> 3) {
                (len, Kind::Plain, 2) => {
                    bytes = &bytes[len..];
                    continue;
                }
                (len, ..) => {
                    let contents = bytes.split_off(..len).unwrap();
                    inner.map_or(Field::Bytes(contents.into()), |inner| Field::Message(parse(contents, inner)))
                }
            },
        };
        message.0.push((key >> 3, field));
    }
    message
}

fn edge(rng: &mut Rng) -> i64 {
    if rng.u8(..3) > 0 { rng.i64(-4..12) } else { EDGES[rng.usize(..EDGES.len())].wrapping_sub(rng.i64(0..2)) }
}

/// `other` is the message at the same place in another model, if that has one.
fn mutate(message: &mut Message, other: Option<&Message>, rng: &mut Rng) {
    let fields = &mut message.0;
    if fields.is_empty() {
        return;
    }
    // Most changes should be within the nodes.
    let mut at = rng.usize(..fields.len());
    for _ in 0..3 {
        if !matches!(fields[at], (1 | 5 | 6 | 7 | 25, Field::Message(_))) && rng.u8(..4) > 0 {
            at = rng.usize(..fields.len());
        }
    }
    let like = |from: &[(u64, Field)], rng: &mut Rng| {
        rng.choice(Vec::from_iter(from.iter().filter(|(tag, _)| *tag == fields[at].0))).map(|(_, own)| own.clone())
    };
    let (sibling, stranger) = (like(fields, rng), other.and_then(|other| like(&other.0, rng)));
    match (&mut fields[at].1, rng.u8(..16)) {
        (_, 0) => drop(fields.remove(at)),
        (_, 1) => fields.insert(at, (fields[at].0, stranger.or(sibling).unwrap())),
        (Field::Message(inner), _) => mutate(
            inner,
            stranger.as_ref().and_then(|own| if let Field::Message(own) = own { Some(own) } else { None }),
            rng,
        ),
        (Field::Int(number), _) => *number = edge(rng),
        (Field::Float(x), _) => *x = [f32::NAN, f32::INFINITY, 1e-30, 0.3, -*x, edge(rng) as f32][rng.usize(..6)],
        (Field::Bytes(bytes), 2..=6) if bytes.len() >= 8 => {
            let at = rng.usize(..bytes.len() / 8) * 8;
            bytes[at..at + 8].copy_from_slice(&edge(rng).to_le_bytes());
        }
        (Field::Bytes(bytes), 7) => bytes.truncate(rng.usize(..=bytes.len() / 2)),
        (field, _) => *field = stranger.filter(|_| rng.bool()).or(sibling).unwrap(),
    }
}

fn mutate_input(x: &Tensor, rng: &mut Rng) -> Tensor {
    let (dim, mut data) = (rng.usize(..x.ndim().max(1)), x.to_data::<i64>());
    match rng.u8(..6) {
        0 if x.ndim() > 0 => x.narrow(dim, 0, rng.usize(..=x.size(dim))),
        1 if x.numel() > 0 && x.ndim() > 0 => x.select(dim, 0),
        2 => x.unsqueeze(dim),
        3 => x.to_dtype(rng.choice([DType::Bool, DType::U8, DType::I64, DType::F16, DType::F64]).unwrap()),
        _ if data.is_empty() => x.clone(),
        _ => {
            data[rng.usize(..x.numel())] = edge(rng);
            Tensor::from_data(data, x.shape()).to_dtype(x.dtype())
        }
    }
}

fn samples() -> Vec<(Message, StateDict)> {
    let x = |shape: &[usize]| Tensor::ones(shape);
    let mut samples = vec![
        (importing::layer(), named([("x", &x(&[3, 2]))])),
        (importing::attention(), named([("x", &x(&[2, 3, 4])), ("mask", &x(&[3]))])),
        (importing::doubling(), named([("x", &x(&[2]))])),
    ];
    let root = std::env::var_os("ONNX_CASES");
    let mut folders =
        Vec::from_iter(root.iter().flat_map(|root| fs::read_dir(root).unwrap()).map(|own| own.unwrap().path()));
    folders.sort();
    for folder in folders.iter().filter(|folder| folder.join("0.in.safetensors").metadata().unwrap().len() < 20_000) {
        let file = parse(&fs::read(folder.join("model.onnx")).unwrap(), Kind::Model);
        samples.push((file, load_tensors(folder.join("0.in.safetensors")).unwrap()));
    }
    samples
}

/// A file may describe any amount of honest work, so only small outputs are computed.
fn load_and_run(path: &Path, inputs: &StateDict) -> Result<()> {
    let outputs = Model::load(path)?.run(inputs)?;
    let is_small = |y: &&Tensor| y.numel() <= 4096 && explain(&[y]).bytes_moved() <= 1 << 24;
    outputs.values().filter(is_small).try_for_each(|y| y.try_to_data::<f64>().map(drop))
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect(name))
}

#[test]
fn no_onnx_file_is_a_crash() {
    let duration = setting("FUZZ_SECONDS").map(Duration::from_secs);
    let seed = setting("FUZZ_SEED").unwrap_or(if duration.is_some() { fastrand::u64(..) } else { 0 });
    let Some(folder) = child_folder() else {
        let folder = tempfile::tempdir().unwrap();
        return match outcome(child("ulimit -v 1048576", folder.path()).env("FUZZ_SEED", seed.to_string())) {
            Ok(report) => print!("{report}"),
            Err(report) => panic!("{report}\nFUZZ_SEED={seed}; the input is in {}", folder.keep().display()),
        };
    };
    // An op's complaint unwinds past the hook, so what comes here is an overflow, a bad index or the like.
    static STRAY: Mutex<Option<(String, String)>> = Mutex::new(None);
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(|info| {
        *STRAY.lock().unwrap() = Some((info.location().unwrap().to_string(), info.to_string()))
    }));

    let (samples, mut rng, start, path) = (samples(), Rng::with_seed(seed), Instant::now(), folder.join("a.onnx"));
    let (mut outcomes, mut faults, mut count, mut ran) = (HashSet::new(), BTreeMap::new(), 0, 0);
    while duration.map_or(count < QUICK_INPUTS, |duration| start.elapsed() < duration) {
        let (mut file, mut inputs) = samples[rng.usize(..samples.len())].clone();
        for _ in 0..rng.usize(1..4) {
            match (rng.u8(..3), rng.choice(Vec::from_iter(inputs.values_mut()))) {
                (0, Some(x)) => *x = mutate_input(x, &mut rng),
                _ => mutate(&mut file, Some(&samples[rng.usize(..samples.len())].0), &mut rng),
            }
        }
        let mut bytes = file.bytes();
        if let Some(byte) = bytes.get_mut(rng.usize(..=10 * file.bytes().len())) {
            *byte = rng.u8(..);
        }
        fs::write(&path, bytes).unwrap();
        fs::write(folder.join("inputs.txt"), format!("{inputs:?}")).unwrap();
        let began = Instant::now();
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| load_and_run(&path, &inputs)));
        let cause =
            outcome.map_or("a panic".to_owned(), |own| own.err().map_or(String::new(), |error| error.to_string()));
        let slow =
            (began.elapsed().as_secs() >= 20).then(|| (format!("slow {count}"), format!("{:?}", began.elapsed())));
        if let Some((place, fault)) = STRAY.lock().unwrap().take().or(slow) {
            fs::copy(&path, folder.join(format!("{count}.onnx"))).unwrap();
            faults.entry(place).or_insert(format!("{count}.onnx: {fault}\n  {cause:.300}"));
        }
        (count, ran) = (count + 1, ran + usize::from(cause.is_empty()));
        outcomes
            .insert(String::from_iter(cause.split(' ').filter(|word| word.bytes().all(|b| b.is_ascii_lowercase()))));
    }
    std::panic::set_hook(usual);
    println!("seed {seed}: {count} inputs, of which {ran} ran; {} kinds of outcome", outcomes.len());
    assert!(faults.is_empty(), "{}", Vec::from_iter(faults.into_values()).join("\n"));
    assert!(ran > 0 && outcomes.len() > 10, "the mutations do not reach the ops");
}
